//! QEMU guests: Debian's cloud kernel, and a busybox initramfs with a shell on the serial port.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Process, binary, run, source};

const READY: &str = "guest is ready";
const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
stty -echo
echo; echo guest is ready
while read -r line; do eval \"$line\"; done
";

fn script_output(script: &str) -> PathBuf {
    run(&mut Command::new(source(script))).trim().into()
}

static KERNEL: LazyLock<PathBuf> = LazyLock::new(|| script_output("scripts/guest-kernel.sh"));
static PATCHED: LazyLock<PathBuf> = LazyLock::new(|| script_output("qemu-patches/build.sh"));

/// `/dev/kvm` can exist and still not boot a guest.
static KVM_WORKS: LazyLock<bool> = LazyLock::new(|| {
    let opens = fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .is_ok();
    opens
        && Vm::launch(&VmOptions::default(), true)
            .console
            .look_for(READY, Duration::from_secs(8))
            .is_some()
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Qemu {
    /// Debian's, with its GPIO device standing in.
    #[default]
    Stock,
    Patched,
}

#[derive(Clone, Debug, Default)]
pub struct VmOptions {
    pub qemu: Qemu,
    /// The tenant's socket, if the guest is to have the device.
    pub socket: Option<PathBuf>,
    /// Files to put in the guest's `/`.
    pub files: Vec<PathBuf>,
    pub without_interrupts: bool,
    pub without_shared_memory: bool,
    pub emulated: bool,
}

pub struct Vm {
    pub console: Process,
    pub is_emulated: bool,
    _folder: TempDir,
}

fn initramfs(folder: &Path, options: &VmOptions) -> std::io::Result<PathBuf> {
    let (root, mut init) = (folder.join("root"), INIT.to_owned());
    ["bin", "proc", "sys", "dev"]
        .iter()
        .try_for_each(|name| fs::create_dir_all(root.join(name)))?;
    fs::copy("/bin/busybox", root.join("bin/busybox"))?;
    fs::copy(binary("weft-guest"), root.join("bin/weft-guest"))?;
    let modules = ["uio.ko", "uio_pci_generic.ko"].map(|module| KERNEL.join(module));
    for file in options.files.iter().chain(&modules) {
        fs::copy(file, root.join(file.file_name().unwrap_or_default()))?;
        let libraries = Command::new("ldd").arg(file).output()?.stdout;
        for library in String::from_utf8_lossy(&libraries)
            .split_whitespace()
            .filter_map(|word| word.strip_prefix('/'))
        {
            fs::create_dir_all(root.join(library).with_file_name(""))?;
            fs::copy(Path::new("/").join(library), root.join(library))?;
        }
    }
    if !options.without_interrupts {
        init = init.replace("stty", "insmod /uio.ko && insmod /uio_pci_generic.ko\nstty");
    }
    fs::write(root.join("init"), init)?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    run(Command::new("sh")
        .args(["-c", "find . | cpio --quiet -o -H newc -R 0:0 >../initrd"])
        .current_dir(&root));
    Ok(folder.join("initrd"))
}

impl Vm {
    pub fn boot(options: &VmOptions) -> Self {
        let mut vm = Self::launch(options, !options.emulated && *KVM_WORKS);
        vm.console.expect(READY);
        vm
    }

    fn launch(options: &VmOptions, kvm: bool) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let (qemu, device) = match options.qemu {
            Qemu::Stock => (Path::new("qemu-system-x86_64"), "vhost-user-gpio-pci"),
            Qemu::Patched => (PATCHED.as_path(), "vhost-user-weft-pci"),
        };
        let mut command = Command::new(qemu);
        let share = if options.without_shared_memory {
            "off"
        } else {
            "on"
        };
        // With one vCPU the emulator drops fences and atomics.
        command.args([
            "-accel",
            if kvm { "kvm" } else { "tcg,thread=multi" },
            "-smp",
            "2",
            "-cpu",
            "max",
            "-m",
            "1G",
        ]);
        command.args([
            "-M",
            "q35,memory-backend=m",
            "-object",
            &format!("memory-backend-memfd,id=m,size=1G,share={share}"),
        ]);
        command.args([
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
        ]);
        command.arg("-kernel").arg(KERNEL.join("vmlinuz"));
        command
            .arg("-initrd")
            .arg(initramfs(folder.path(), options).expect("the initramfs is built"));
        command.args([
            "-append",
            "console=ttyS0 quiet panic=-1 hugepages=16 no_timer_check",
        ]);
        if let Some(socket) = &options.socket {
            command.args([
                "-chardev",
                &format!("socket,id=weft,path={},reconnect=1", socket.display()),
            ]);
            command.args(["-device", &format!("{device},chardev=weft")]);
        }
        Self {
            console: Process::spawn(command),
            is_emulated: !kvm,
            _folder: folder,
        }
    }

    /// Runs a shell command to its end, and returns what it printed and whether it succeeded.
    pub fn run(&mut self, command: &str) -> (String, bool) {
        let before = self.console.log.len();
        self.console
            .type_line(&format!("{command}; echo exit status $?"));
        let succeeded = self.console.expect("exit status").ends_with(" 0");
        (self.console.log[before..].to_owned(), succeeded)
    }

    /// Starts an echo server on UDP port 7, in the background. Returns what it said was admitted.
    pub fn echo(&mut self, options: &str) -> String {
        self.console
            .type_line(&format!("weft-guest {options} echo --udp 7 &"));
        let admitted = self.console.expect("admitted");
        self.console.expect("echoing");
        admitted
    }

    /// Resets the machine, without stopping anything first.
    pub fn reboot(&mut self) {
        self.console.type_line("reboot -f");
        self.console.expect(READY);
    }
}
