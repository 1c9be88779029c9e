//! Linux's own eBPF, through libbpf: the oracle of the tests, and the peer of the benchmarks.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};
use std::time::Duration;

type Handle = *mut c_void;

/// The start of `struct bpf_test_run_opts`.
#[repr(C)]
struct TestRun {
    size: usize,
    data_in: *const u8,
    data_out: *mut u8,
    size_in: u32,
    size_out: u32,
    context_in: *const [u32; 6],
    context_out: usize,
    context_sizes: [u32; 2],
    verdict: u32,
    repeat: c_int,
    nanoseconds: u32,
    flags: u32,
}

#[link(name = "bpf")]
unsafe extern "C" {
    fn libbpf_set_print(printer: Handle) -> Handle;
    fn bpf_object__open_mem(bytes: *const u8, length: usize, options: Handle) -> Handle;
    fn bpf_object__load(object: Handle) -> c_int;
    fn bpf_object__close(object: Handle);
    fn bpf_object__next_map(object: Handle, map: Handle) -> Handle;
    fn bpf_object__next_program(object: Handle, program: Handle) -> Handle;
    fn bpf_object__find_map_fd_by_name(object: Handle, name: *const c_char) -> c_int;
    fn bpf_object__find_program_by_name(object: Handle, name: *const c_char) -> Handle;
    fn bpf_map__set_pin_path(map: Handle, path: *const c_char) -> c_int;
    fn bpf_object__find_map_by_name(object: Handle, name: *const c_char) -> Handle;
    fn bpf_map__fd(map: Handle) -> c_int;
    fn bpf_map__key_size(map: Handle) -> u32;
    fn bpf_map__value_size(map: Handle) -> u32;
    fn bpf_program__fd(program: Handle) -> c_int;
    fn bpf_map_update_elem(map: c_int, key: *const u8, value: *const u8, flags: u64) -> c_int;
    fn bpf_map_lookup_elem(map: c_int, key: *const u8, value: *mut u8) -> c_int;
    fn bpf_prog_test_run_opts(program: c_int, options: *mut TestRun) -> c_int;
    fn bpf_xdp_attach(interface: c_int, program: c_int, flags: u32, options: Handle) -> c_int;
    safe fn libbpf_num_possible_cpus() -> c_int;
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::from_raw_os_error(-result))
    } else {
        Ok(result)
    }
}

/// An object that Linux has verified and compiled.
pub struct Loaded {
    object: Handle,
    program: c_int,
}

// SAFETY: a loaded object is only read, and the rest is system calls.
unsafe impl Sync for Loaded {}

impl Loaded {
    /// Its maps are its own: none is pinned.
    pub fn new(bytes: &[u8]) -> io::Result<Self> {
        // SAFETY: the bytes outlive the loading, and each handle is used while its object is open.
        unsafe {
            if std::env::var_os("WEFT_LIBBPF_LOG").is_none() {
                libbpf_set_print(null_mut());
            }
            let mut loaded = Self {
                object: bpf_object__open_mem(bytes.as_ptr(), bytes.len(), null_mut()),
                program: -1,
            };
            if loaded.object.is_null() {
                return Err(io::Error::last_os_error());
            }
            let next = |&map: &Handle| {
                Some(bpf_object__next_map(loaded.object, map)).filter(|map| !map.is_null())
            };
            std::iter::successors(next(&null_mut()), next)
                .for_each(|map| _ = bpf_map__set_pin_path(map, null()));
            check(bpf_object__load(loaded.object))?;
            loaded.program = check(bpf_program__fd(bpf_object__next_program(
                loaded.object,
                null_mut(),
            )))?;
            Ok(loaded)
        }
    }

    /// Chooses the program to run, in the place of the object's first.
    pub fn choose(&mut self, name: &str) {
        let name = CString::new(name).expect("a name");
        // SAFETY: the object is open; libbpf takes a null program to be an error.
        let program = unsafe {
            bpf_program__fd(bpf_object__find_program_by_name(self.object, name.as_ptr()))
        };
        self.program = check(program).expect("the program exists");
    }

    /// Puts in those of [`crate::programs::entries`] that the object has maps for.
    pub fn fill(&self) {
        for (name, key, value) in crate::programs::entries() {
            let (Some(map), key, values) = self.prepare(name, &key, &value) else {
                continue;
            };
            // SAFETY: both buffers are at least as large as the map's.
            check(unsafe { bpf_map_update_elem(map, key.as_ptr(), values.as_ptr(), 0) })
                .expect(name);
        }
    }

    /// Sets entries of a map that is not per CPU. Keys and values must have the map's sizes.
    pub fn update(&self, map: &str, entries: &[(Vec<u8>, Vec<u8>)]) -> io::Result<()> {
        let name = CString::new(map)?;
        // SAFETY: the object is open, and libbpf takes a null map to be an error.
        let (map, sizes) = unsafe {
            let map = bpf_object__find_map_by_name(self.object, name.as_ptr());
            let descriptor = check(bpf_map__fd(map))?;
            (
                descriptor,
                [bpf_map__key_size(map), bpf_map__value_size(map)],
            )
        };
        entries.iter().try_for_each(|(key, value)| {
            assert_eq!([key.len() as u32, value.len() as u32], sizes, "{name:?}");
            // SAFETY: both buffers have the map's sizes.
            check(unsafe { bpf_map_update_elem(map, key.as_ptr(), value.as_ptr(), 0) }).map(drop)
        })
    }

    /// The value that stands for the program in a program array.
    pub fn handle(&self) -> Vec<u8> {
        self.program.to_ne_bytes().into()
    }

    /// The map, and room for any key and for every CPU's value. Linux knows the real sizes.
    fn prepare(&self, map: &str, key: &[u8], value: &[u8]) -> (Option<c_int>, Vec<u8>, Vec<u8>) {
        let (name, mut key, mut value) = (
            CString::new(map).expect("a name"),
            key.to_vec(),
            value.to_vec(),
        );
        key.resize(512, 0);
        value.resize(value.len().next_multiple_of(8), 0);
        // SAFETY: the object is open.
        let map =
            check(unsafe { bpf_object__find_map_fd_by_name(self.object, name.as_ptr()) }).ok();
        (map, key, value.repeat(libbpf_num_possible_cpus() as usize))
    }

    /// `size` is that of the map's values, and `cpu` is 0 unless the map is per CPU.
    pub fn look_up(&self, map: &str, key: &[u8], size: usize, cpu: usize) -> Option<Vec<u8>> {
        let (map, key, mut values) = self.prepare(map, key, &vec![0; size]);
        // SAFETY: both buffers are at least as large as the map's.
        check(unsafe { bpf_map_lookup_elem(map?, key.as_ptr(), values.as_mut_ptr()) }).ok()?;
        Some(values[cpu * size.next_multiple_of(8)..][..size].to_vec())
    }

    /// Runs the program `repeat` times on one buffer. Returns the last verdict, the packet, and
    /// the mean time of a run as Linux measured it, which leaves the system call out.
    pub fn run(&self, packet: &[u8], repeat: u32) -> io::Result<(u32, Vec<u8>, Duration)> {
        self.run_from(None, packet, repeat)
    }

    /// Like [`Loaded::run`], as if from an interface of the calling thread's namespace.
    pub fn run_from(
        &self,
        interface: Option<u32>,
        packet: &[u8],
        repeat: u32,
    ) -> io::Result<(u32, Vec<u8>, Duration)> {
        let context = interface.map(|index| [0, packet.len() as u32, 0, index, 0, 0]);
        let mut out = vec![0; 16 << 10];
        let mut run = TestRun {
            size: size_of::<TestRun>(),
            data_in: packet.as_ptr(),
            data_out: out.as_mut_ptr(),
            size_in: packet.len() as u32,
            size_out: out.len() as u32,
            context_in: context.as_ref().map_or(null(), std::ptr::from_ref),
            context_out: 0,
            context_sizes: [context.map_or(0, |md| size_of_val(&md) as u32), 0],
            verdict: 0,
            repeat: repeat as c_int,
            nanoseconds: 0,
            flags: 0,
        };
        // SAFETY: the buffers have the sizes given.
        check(unsafe { bpf_prog_test_run_opts(self.program, &mut run) })?;
        out.truncate(run.size_out as usize);
        Ok((
            run.verdict,
            out,
            Duration::from_nanos(run.nanoseconds.into()),
        ))
    }

    /// Attaches to an interface of the calling thread's namespace, in the place of what is there.
    pub fn attach(&self, interface: u32) -> io::Result<()> {
        // SAFETY: the call takes numbers.
        check(unsafe { bpf_xdp_attach(interface as c_int, self.program, 0, null_mut()) }).map(drop)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use; null is allowed.
        unsafe { bpf_object__close(self.object) };
    }
}

/// Why this process cannot load eBPF into Linux, if it cannot.
pub fn obstacle() -> Option<String> {
    let object = crate::programs::compile_text(
        "__attribute__((section(\"xdp\"))) int pass(void) { return 2; }",
        "",
    );
    let tried = Loaded::new(&object.bytes).and_then(|loaded| loaded.run(&[0; 64], 1));
    tried.err().map(|error| {
        format!("Linux does not run eBPF for this process ({error}); it takes real root")
    })
}
