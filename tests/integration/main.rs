//! Tests of the whole product: real backends, with processes and VMs as tenants.

mod config;
mod hostile;
mod ports;
mod protocols;
mod tenants;
mod vms;

/// Fails unless `text` has every one of `parts`.
#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "expected {parts:?} in:\n{text}"
    );
}

/// Runs `weft`, and returns its exit status and all that it printed.
fn weft(arguments: &str) -> (i32, String) {
    let output = std::process::Command::new(weft_testbed::binary("weft"))
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
