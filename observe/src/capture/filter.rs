//! tcpdump's filters, through libpcap: compiled by the client, and checked and run by the backend.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use serde::{Deserialize, Serialize};

const ETHERNET: c_int = 1;
const UNKNOWN_NETMASK: u32 = u32::MAX;
/// The most instructions, as in Linux. With no jump backwards, this bounds a worker's time.
const LONGEST: usize = 4096;
const JUMP_ALWAYS: u16 = 0x05;

/// Classic BPF's `code`, `jt`, `jf` and `k`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Instruction(u16, u8, u8, u32);

#[repr(C)]
struct Compiled {
    length: c_uint,
    instructions: *mut Instruction,
}

#[link(name = "pcap")]
unsafe extern "C" {
    fn pcap_open_dead(link: c_int, snap_length: c_int) -> *mut c_void;
    fn pcap_close(handle: *mut c_void);
    fn pcap_geterr(handle: *mut c_void) -> *const c_char;
    fn pcap_compile(
        handle: *mut c_void,
        compiled: &mut Compiled,
        text: *const c_char,
        optimise: c_int,
        netmask: u32,
    ) -> c_int;
    fn pcap_freecode(compiled: &mut Compiled);
    fn bpf_validate(instructions: *const Instruction, length: c_int) -> c_int;
    fn bpf_filter(
        instructions: *const Instruction,
        frame: *const u8,
        length: c_uint,
        available: c_uint,
    ) -> c_uint;
}

/// A filter that ends on every frame, and stays inside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Vec<Instruction>", into = "Vec<Instruction>")]
pub struct Filter(Vec<Instruction>);

impl Filter {
    pub fn compile(text: &str) -> Result<Self, String> {
        let text = CString::new(text).map_err(|error| error.to_string())?;
        let mut compiled = Compiled {
            length: 0,
            instructions: std::ptr::null_mut(),
        };
        // SAFETY: the handle is checked and closed once, and what it owns is copied before that.
        let instructions = unsafe {
            let handle = pcap_open_dead(ETHERNET, u16::MAX.into());
            if handle.is_null() {
                return Err("libpcap has no memory".into());
            }
            let outcome =
                match pcap_compile(handle, &mut compiled, text.as_ptr(), 1, UNKNOWN_NETMASK) {
                    0 => Ok(std::slice::from_raw_parts(
                        compiled.instructions,
                        compiled.length as usize,
                    )
                    .to_vec()),
                    _ => Err(CStr::from_ptr(pcap_geterr(handle))
                        .to_string_lossy()
                        .into_owned()),
                };
            pcap_freecode(&mut compiled);
            pcap_close(handle);
            outcome
        };
        instructions?.try_into()
    }

    pub fn matches(&self, frame: &[u8]) -> bool {
        let length = frame.len() as c_uint;
        // SAFETY: the instructions were checked, and read no more than `length` bytes.
        unsafe { bpf_filter(self.0.as_ptr(), frame.as_ptr(), length, length) != 0 }
    }
}

/// libpcap validates some codes that make it abort the process when it runs them.
fn is_known(code: u16) -> bool {
    let (class, rest) = (code & 7, code & !7);
    match class {
        0 => matches!(
            rest,
            0 | 0x20 | 0x28 | 0x30 | 0x40 | 0x48 | 0x50 | 0x60 | 0x80
        ),
        1 => matches!(rest, 0 | 0x60 | 0x80 | 0xb0),
        2 | 3 => rest == 0,
        4 => rest <= 0xa8 && rest != 0x88,
        5 => rest <= 0x48 && rest != 0x08,
        6 => matches!(rest, 0 | 0x10),
        _ => matches!(rest, 0 | 0x80),
    }
}

impl TryFrom<Vec<Instruction>> for Filter {
    type Error = String;

    fn try_from(all: Vec<Instruction>) -> Result<Self, String> {
        if all.len() > LONGEST {
            return Err(format!("it takes more than {LONGEST} instructions"));
        }
        let loops = |it: &Instruction| it.0 == JUMP_ALWAYS && it.3 as usize >= LONGEST;
        if all.iter().any(loops) {
            return Err("it has a loop, as `protochain` does, which a worker must not run".into());
        }
        // SAFETY: the call only reads the instructions.
        let is_valid = unsafe { bpf_validate(all.as_ptr(), all.len() as c_int) != 0 };
        match is_valid && all.iter().all(|it| is_known(it.0)) {
            true => Ok(Self(all)),
            false => Err("it is not valid classic BPF".into()),
        }
    }
}

impl From<Filter> for Vec<Instruction> {
    fn from(filter: Filter) -> Self {
        filter.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETURN: Instruction = Instruction(0x06, 0, 0, 1);

    #[test]
    fn every_instruction_that_is_accepted_can_be_run() {
        let mut accepted = 0;
        for code in 0..0x200 {
            for k in [0, 1, 15, 16, 63, 4096, u32::MAX - 1, u32::MAX] {
                let all = vec![Instruction(code, 0, 1, k), RETURN, RETURN];
                if let Ok(filter) = Filter::try_from(all) {
                    filter.matches(&[0xff; 64]);
                    accepted += usize::from(k == 1);
                }
            }
        }
        assert_eq!(accepted, 49, "classic BPF has so many");
    }

    #[test]
    fn a_filter_that_could_run_for_ever_or_off_its_end_is_refused() {
        assert!(
            Filter::compile("ip6 protochain 6")
                .unwrap_err()
                .contains("loop")
        );
        for all in [
            vec![],
            vec![Instruction(0, 0, 0, 0)],
            vec![RETURN; LONGEST + 1],
        ] {
            assert!(Filter::try_from(all).is_err());
        }
    }
}
