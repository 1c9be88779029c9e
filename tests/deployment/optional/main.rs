//! Tests that need something which not every machine has. Each says so if it is skipped.

mod cloud_hypervisor;
mod host;
mod libvirt;
mod packages;

use libtest_mimic::{Arguments, Completion, Trial};

/// The error is the reason for skipping. A failure is a panic.
type Test = fn() -> Result<(), String>;

fn main() {
    let tests: [(&str, Test); _] = [
        (
            "cloud_hypervisor_and_qemu_share_a_backend",
            cloud_hypervisor::shares_a_backend_with_qemu,
        ),
        (
            "libvirt_runs_a_domain_as_another_user",
            libvirt::runs_a_domain_as_another_user,
        ),
        (
            "packages_install_work_and_go",
            packages::debs_install_work_and_go,
        ),
        ("cargo_installs_from_git", packages::cargo_installs_from_git),
    ];
    let trials = tests.map(|(name, test)| {
        Trial::ignorable_test(name, move || {
            Ok(test().map_or_else(Completion::ignored_with, |()| Completion::Completed))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
