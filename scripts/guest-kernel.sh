#!/usr/bin/env bash
# Unpacks Debian's cloud kernel for the test guests, without installing it, and prints its folder.
set -euo pipefail

folder=${WEFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weft}/guest-kernel

image_package() {
    apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image-/ { print $2; exit }'
}

if [ ! -e "$folder/vmlinuz" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    chmod 777 "$work"
    cd "$work"
    if ! apt-get download -qq "$(image_package)" >&2; then
        echo "Cannot download the guest kernel: run 'apt-get update' as root, and try again" >&2
        exit 1
    fi
    dpkg-deb -x ./*.deb root
    mkdir -p "$folder"
    find root \( -name uio.ko -o -name uio_pci_generic.ko \) -exec cp {} "$folder" \;
    cp root/boot/vmlinuz-* "$folder/vmlinuz"
fi
echo "$folder"
