#!/usr/bin/env bash
# Runs a command with the right to make network namespaces: as root, or in a user namespace.
set -euo pipefail

if [ "$(id -u)" = 0 ] && unshare --net true 2>/dev/null; then
    exec "$@"
elif unshare --user --map-root-user --net true 2>/dev/null; then
    exec unshare --user --map-root-user --net "$@"
fi
echo "Cannot make a network namespace: run as root, or allow user namespaces" >&2
exit 1
