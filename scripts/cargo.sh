#!/usr/bin/env bash
# Runs cargo, first installing Rust with rustup if this machine has none that is new enough.
set -euo pipefail

wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

# The bitcode of another Rust may be for another LLVM; this one's is known to link.
if ! rustc -V 2>/dev/null | grep -q "^rustc $wanted"; then
    if ! command -v rustup >/dev/null; then
        echo "Installing rustup, for Rust $wanted" >&2
        "$(dirname "$0")/install-packages.sh" download >&2
        curl --proto '=https' -sSf https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain none >&2
    fi
    rustup run "$wanted" true 2>/dev/null ||
        rustup toolchain install "$wanted" --profile minimal -c clippy -c rustfmt >&2
    PATH=$(dirname "$(rustup which --toolchain "$wanted" cargo)"):$PATH
fi
exec cargo "$@"
