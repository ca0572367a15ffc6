#!/bin/busybox sh
# The guest's first process. It mounts the host's files read-only, and runs GUEST_COMMAND there.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
# shellcheck disable=SC2086
exec switch_root /host $GUEST_COMMAND
