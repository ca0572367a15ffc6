#!/usr/bin/env bash
# Writes Debian's kernel and a RAM disk for the test machine into a folder. It needs no root.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# In the order in which they must be loaded.
modules=(
    virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_console
    netfs fscache 9pnet 9pnet_virtio 9p
    crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe
    veth llc stp bridge sch_prio sch_netem cls_u32
)

mkdir -p "$1"
cd "$1"
rm -rf unpacked root ./*.deb
mkdir -p unpacked root/{bin,host,modules}
apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends:/ {print $2; exit}')"
patterns=("${modules[@]/#/*/}")
dpkg-deb --fsys-tarfile ./*.deb |
    tar -x -C unpacked --transform 's|.*/||' --wildcards '*/vmlinuz-*' "${patterns[@]/%/.ko*}"

mv unpacked/vmlinuz-* vmlinuz
for index in "${!modules[@]}"; do
    file=(unpacked/"${modules[index]}".ko*)
    mv "${file[0]}" "root/modules/$((100 + index))-${file[0]##*/}"
done
cp "$(command -v busybox)" root/bin/
cp "$here/init.sh" root/init
(cd root && find . | busybox cpio -o -H newc) >initrd.part
rm -rf unpacked root ./*.deb
mv initrd.part initrd
