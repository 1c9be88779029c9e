#!/usr/bin/env bash
# Builds Debian's QEMU 7.2 with the vhost-user-weft-pci device, and prints the binary's path.
# A build is kept under $WEFT_CACHE (default ~/.cache/weft) until a file in this folder changes.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${WEFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weft}
digest=$(cat "$here"/*.c "$here"/*.patch "$here/build.sh" | sha256sum | cut -c1-16)
binary=$cache/qemu-$digest/qemu-system-x86_64

# Uses a private package index, so that the system's needs no deb-src entries.
fetch_source() {
    mkdir -p parts lists/partial
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Origin: Debian' 'Identifier: Packages' | sort -u | sed 's/^/deb-src /' >parts/debian.list
    local private=(-o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/parts"
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
    apt-get "${private[@]}" update
    apt-get "${private[@]}" source qemu
}

build() {
    cd qemu-7.2*/
    cp "$here/vhost-user-weft-pci.c" hw/virtio/
    patch -p1 <"$here/register-device.patch"
    printf 'CONFIG_%s=y\n' Q35 I440FX VIRTIO_PCI VIRTIO_SERIAL VIRTIO_BLK VIRTIO_NET PCIE_PORT \
        >configs/devices/x86_64-softmmu/weft.mak
    ./configure --target-list=x86_64-softmmu --without-default-features \
        --without-default-devices --with-devices-x86_64=weft --enable-kvm --enable-tcg \
        --enable-vhost-user --enable-vhost-net --enable-fdt=system --disable-install-blobs \
        --disable-debug-info --disable-werror --with-git-submodules=ignore \
        --firmwarepath=/usr/share/qemu:/usr/share/seabios:/usr/lib/ipxe/qemu
    # Only Weft's own file is held to -Wextra; QEMU's headers need the two exceptions.
    local object=libqemu-x86_64-softmmu.fa.p/hw_virtio_vhost-user-weft-pci.c.o
    ninja -C build qemu-system-x86_64
    (cd build && eval "$(ninja -t commands "$object" | tail -n 1)" \
        -Wall -Wextra -Werror -Wno-unused-parameter -Wno-sign-compare -fsyntax-only)
    # QEMU finds no BIOS when it runs from its build folder.
    install -D build/qemu-system-x86_64 "$binary"
}

if [ ! -x "$binary" ]; then
    "$here/../scripts/install-packages.sh" qemu-build >&2
    mkdir -p "$cache"
    work=$(mktemp -d)
    log=$cache/qemu-build.log
    trap '[ -x "$binary" ] || tail -n 30 "$log" >&2; rm -rf "$work"' EXIT
    echo "Building QEMU, about 5 CPU-minutes; the log is $log" >&2
    (cd "$work"; fetch_source; build) >"$log" 2>&1
fi
echo "$binary"
