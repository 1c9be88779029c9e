//! A tenant that breaks the rules gets errors and counted drops, while two others lose nothing.

use std::io::Write;
use std::os::unix::net::UnixStream;

use weft_abi::control::{Claim, Header, Hello, Operation, Piece, Placement, QueueSetup, Slot};
use weft_abi::{Plain, queue};
use weft_guest_driver::{Control, Error, Options, Source, Status};
use weft_protos::udp;
use weft_testbed::{Backend, PATIENCE, Stream, UdpTenant, eventually, programs};

use crate::assert_says;

const ARENA_AT: usize = 2 << 20;
const HELLO: Hello = Hello {
    oldest: 1,
    newest: 1,
    reserved: 0,
    clock: 0,
};
const OUTBOUND: QueueSetup = QueueSetup {
    lane: 0,
    direction: 1,
    index: 0,
    slot: 0,
    offset: 1 << 20,
    capacity: 4096,
};
const INBOUND: QueueSetup = QueueSetup {
    direction: 0,
    offset: 1 << 19,
    ..OUTBOUND
};

/// Runs `misbehave` for the tenant `c`, at 10.0.0.3, which must afterwards work as well as ever.
fn beside_a_stream(misbehave: impl FnOnce(&mut Backend)) {
    let mut backend = Backend::start(
        &(Backend::pair_config("", "")
            + "[[tenant]]\nname = 'c'\naddresses = ['10.0.0.3/24']\nmax_arena_mib = 32"),
    );
    let _echo = backend.echo("b");
    let stream = Stream::from_tenant(UdpTenant::new(backend.device("a"), 0), "10.0.0.2:7");
    misbehave(&mut backend);
    assert_eq!(
        UdpTenant::new(backend.device("c"), 0).round_trip("10.0.0.2:7", b"reformed"),
        b"reformed"
    );
    stream.finish();
    backend
        .process
        .look_for("panicked", std::time::Duration::ZERO);
    assert!(!backend.process.log.contains("panicked"));
}

fn connect(backend: &Backend) -> Control {
    Control::connect(&backend.socket("c"), &Options::default()).unwrap()
}

/// Sets UDP up by hand: its map at 64 KiB, a queue each way, and every port claimed.
fn set_up(control: &mut Control) {
    let (slot, arena) = (Slot::default(), control.pieces()[0]);
    let claim = Claim {
        slot: 0,
        protocol: 17,
        first_port: 0,
        last_port: u16::MAX,
    };
    for (operation, body) in [
        (Operation::Hello, HELLO.as_bytes()),
        (Operation::Arena, arena.as_bytes()),
        (Operation::Admit, &[slot.as_bytes(), udp::OBJECT].concat()),
        (
            Operation::Attach,
            &[
                slot.as_bytes(),
                Placement {
                    offset: 1 << 16,
                    flags: 1,
                }
                .as_bytes(),
            ]
            .concat(),
        ),
        (Operation::Queue, OUTBOUND.as_bytes()),
        (Operation::Queue, INBOUND.as_bytes()),
        (Operation::Claim, claim.as_bytes()),
        (Operation::Start, &[]),
    ] {
        control.request(operation, body).unwrap();
    }
}

#[track_caller]
fn assert_rejected(outcome: Result<Vec<u8>, Error>, expected: Status, complaint: &str) {
    let Err(Error::Rejected { status, message }) = outcome else {
        panic!("{outcome:?}")
    };
    assert_says(message, &[complaint]);
    assert_eq!(status, expected);
}

#[test]
fn malformed_requests_are_answered_with_the_cause() {
    beside_a_stream(|backend| {
        let mut control = connect(backend);
        let header = |version, code, length| {
            Header {
                version,
                code,
                length,
            }
            .as_bytes()
            .to_vec()
        };
        assert_rejected(
            control.exchange(&[1, 2, 3], PATIENCE),
            Status::Malformed,
            "has 3 bytes",
        );
        assert_rejected(
            control.exchange(&header(1, 1, u32::MAX), PATIENCE),
            Status::Malformed,
            "announces 4294967295",
        );
        assert_rejected(
            control.exchange(&header(1, 999, 0), PATIENCE),
            Status::Unsupported,
            "no operation 999",
        );
        assert_rejected(
            control.exchange(&header(7, 9, 0), PATIENCE),
            Status::Unsupported,
            "speaks version 1",
        );
        assert_rejected(
            control.request(Operation::Start, &[]),
            Status::NeedsHello,
            "say hello",
        );
        assert_rejected(
            control.request(Operation::Hello, &[0; 3]),
            Status::Malformed,
            "where a Hello of 16 belongs",
        );
        assert_rejected(
            control.request(
                Operation::Hello,
                Hello {
                    oldest: 2,
                    newest: 9,
                    ..HELLO
                }
                .as_bytes(),
            ),
            Status::Unsupported,
            "upgrade",
        );
        control
            .request(Operation::Hello, Hello { newest: 9, ..HELLO }.as_bytes())
            .unwrap();
        assert_rejected(
            control.request(Operation::Start, &[]),
            Status::Invalid,
            "no arena",
        );

        set_up(&mut control);
        let too_new = Hello {
            oldest: 2,
            newest: 2,
            ..HELLO
        };
        assert_rejected(
            control.request(Operation::Hello, too_new.as_bytes()),
            Status::Unsupported,
            "upgrade",
        );
        assert_eq!(backend.status("c")["state"], "running");
        for (setup, complaint) in [
            (
                QueueSetup {
                    lane: 1,
                    ..OUTBOUND
                },
                "no queue 0 of lane 1",
            ),
            (
                QueueSetup {
                    slot: 3,
                    ..OUTBOUND
                },
                "slot 3 holds no protocol",
            ),
            (
                QueueSetup {
                    offset: u32::MAX - 63,
                    ..OUTBOUND
                },
                "inside the arena",
            ),
            (
                QueueSetup {
                    capacity: 4097,
                    ..INBOUND
                },
                "multiples of 64",
            ),
        ] {
            assert_rejected(
                control.request(Operation::Queue, setup.as_bytes()),
                Status::Invalid,
                complaint,
            );
        }
        for offset in [8, (16 << 20) - 64, u32::MAX - 63] {
            let body = [
                Slot::default().as_bytes(),
                Placement { offset, flags: 1 }.as_bytes(),
            ]
            .concat();
            assert_rejected(
                control.request(Operation::Attach, &body),
                Status::Invalid,
                "map `sockets` cannot lie",
            );
        }
        for (protocol, complaint) in [
            (58, "cannot be claimed"),
            (273, "cannot be claimed"),
            (17, "already claimed"),
        ] {
            assert_rejected(
                control.request(
                    Operation::Claim,
                    Claim {
                        protocol,
                        ..Claim::default()
                    }
                    .as_bytes(),
                ),
                Status::Invalid,
                complaint,
            );
        }
    });
}

#[test]
fn an_arena_outside_guest_memory_is_refused() {
    beside_a_stream(|backend| {
        let mut control = connect(backend);
        control.request(Operation::Hello, HELLO.as_bytes()).unwrap();
        let whole = control.pieces()[0];
        for (pieces, complaint) in [
            (
                vec![Piece {
                    address: 1 << 40,
                    ..whole
                }],
                "outside guest memory",
            ),
            (
                vec![Piece {
                    length: whole.length + 4096,
                    ..whole
                }],
                "outside guest memory",
            ),
            (
                vec![Piece {
                    length: !4095,
                    ..whole
                }],
                "outside guest memory",
            ),
            (
                vec![Piece {
                    address: 100,
                    ..whole
                }],
                "whole pages",
            ),
            (vec![whole; 3], "max_arena_mib"),
            (
                vec![
                    Piece {
                        length: 4096,
                        ..whole
                    };
                    513
                ],
                "513 pieces",
            ),
            (vec![], "0 pieces"),
        ] {
            let body: Vec<u8> = pieces.iter().flat_map(Plain::as_bytes).copied().collect();
            assert_rejected(
                control.request(Operation::Arena, &body),
                Status::Invalid,
                complaint,
            );
        }
    });
}

#[test]
fn a_refused_program_gets_its_own_line_back() {
    let source = "#include <weft.h>\nWEFT_ON_RX int on_rx(const struct weft_ctx *ctx)\n{\n    \
                  return *(char *)ctx->data;\n}\n";
    let object = programs::compile_text(source, "");
    beside_a_stream(|backend| {
        let mut device = backend.device("c");
        assert_says(
            device.load(Source::Object(&object.bytes)).unwrap_err(),
            &["`on_rx` may read past the end of the packet", "program.c:4"],
        );
        assert_says(
            device.load(Source::Object(b"not an object")).unwrap_err(),
            &["not a usable eBPF object"],
        );
        assert_says(
            device.load(Source::Object(&vec![0; 2 << 20])).unwrap_err(),
            &["limit"],
        );
    });
}

#[test]
fn corrupt_queue_positions_and_lengths_are_counted() {
    beside_a_stream(|backend| {
        let mut control = connect(backend);
        set_up(&mut control);
        control.memory().write(
            ARENA_AT + OUTBOUND.offset as usize + queue::RECORDS_AT,
            &u32::MAX,
        );
        backend.expect_count("c", "drop_queue_corrupt", 1);
        control.memory().write(
            ARENA_AT + INBOUND.offset as usize + queue::HEAD_AT,
            &12345_u32,
        );
        assert_rejected(
            control.request(Operation::Queue, INBOUND.as_bytes()),
            Status::Invalid,
            "impossible position",
        );
    });
}

#[test]
fn random_requests_and_random_memory_harm_nobody() {
    beside_a_stream(|backend| {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20 {
            let mut control = connect(backend);
            set_up(&mut control);
            // Datagrams to itself, so that the scribbled map and inbound queue are used too.
            let own = weft_abi::Address::from_v4([10, 0, 0, 3]);
            for record in 0..60 {
                let at = ARENA_AT + OUTBOUND.offset as usize + queue::RECORDS_AT + 64 * record;
                control.memory().write(at + 8 + 16, &own);
                control.memory().write(at, &(queue::READY | 48));
            }
            for _ in 0..100 {
                for _ in 0..1000 {
                    let word = [
                        random.u32(..),
                        random.u32(..4096),
                        queue::READY | random.u32(..100),
                    ][random.usize(..3)];
                    control
                        .memory()
                        .write(ARENA_AT + 4 * random.usize(..300 << 10), &word);
                }
                let words: Vec<u32> = (0..random.usize(..7))
                    .map(|_| [0, 0, 1, 17, 4096, random.u32(..)][random.usize(..6)])
                    .collect();
                let body: Vec<u8> = words.iter().flat_map(Plain::as_bytes).copied().collect();
                let outcome =
                    control.request(Operation::from_number(random.u16(2..=11)).unwrap(), &body);
                assert!(
                    matches!(outcome, Ok(_) | Err(Error::Rejected { .. })),
                    "{outcome:?}"
                );
            }
            // Last, the virtqueues themselves.
            (0..6 << 10).for_each(|word| {
                _ = control
                    .memory()
                    .write(4 * word, &(random.u32(..) >> random.u32(..32)))
            });
            let _ = control.exchange(&[0; 8], std::time::Duration::from_millis(20));
        }
    });
}

#[test]
fn nonsense_on_the_socket_ends_only_that_connection() {
    beside_a_stream(|backend| {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (mut socket, size) = (
                UnixStream::connect(backend.socket("c")).unwrap(),
                [0, 8, 40, 4096][random.usize(..4)],
            );
            let body: Vec<u8> = (0..size).map(|_| random.u8(..3)).collect();
            let _ = socket
                .write_all(&[[3, 1, 0, random.u32(..44), 1, size].as_bytes(), &body].concat());
        }
    });
}

#[test]
fn truncating_its_memory_detaches_only_that_tenant() {
    beside_a_stream(|backend| {
        let guest = backend.echo("c");
        let files = std::fs::read_dir(format!("/proc/{}/fd", guest.id()))
            .unwrap()
            .map(|file| file.unwrap().path());
        let memory = files
            .into_iter()
            .find(|file| {
                std::fs::read_link(file)
                    .unwrap()
                    .to_string_lossy()
                    .contains("memfd:weft")
            })
            .unwrap();
        // Stopped, so that it does not die first and hang up by itself.
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(guest.id() as i32),
            nix::sys::signal::SIGSTOP,
        )
        .unwrap();
        std::fs::File::create(memory).unwrap();
        backend.process.expect("c: detached: a bus error");
        eventually("c is detached", || {
            backend.status("c")["state"] == "detached"
        });
    });
}
