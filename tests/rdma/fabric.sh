#!/bin/sh
# Three soft-RoCE ports on one switch: rxeN on the interface nicN, with the address 10.0.0.(N+1).
#
# Soft-RoCE works only in the first network namespace, so all three addresses are local. The rules
# make them local only for packets that arrive, which sends the others through the switch.
# The argument is where to make a root in memory that holds the probe's programs.
set -e
for setting in accept_local=1 arp_ignore=1 arp_announce=2; do
    echo "${setting#*=}" >"/proc/sys/net/ipv4/conf/all/${setting%=*}"
done
# Soft-RoCE locks up if its own interface drops a packet.
echo 100000 >/proc/sys/net/core/netdev_max_backlog
ip -batch - <<END
link set lo up
link add switch up type bridge
rule add pref 20 iif lo to 10.0.0.0/24 lookup main
rule add pref 30 lookup local
rule del pref 0
END
for node in 0 1 2; do
    ip -batch - <<END
link add nic$node up mtu 9000 type veth peer name port$node mtu 9000
link set port$node up master switch
address add 10.0.0.$((node + 1))/24 dev nic$node
END
    rdma link add "rxe$node" type rxe netdev "nic$node"
done

# Each node's processes get a namespace, which joins only the network that perftest's ends meet on.
# They keep the first namespace's sysfs, as a pod does that mounts its host's, with only their own
# device listed in it.
mount -t tmpfs tmpfs /run
ip link add control up type bridge
for node in 0 1 2; do
    ip -batch - <<END
netns add node$node
link add control$node up master control type veth peer name eth0 netns node$node
END
    ip -netns "node$node" -batch - <<END
address add 10.1.0.$((node + 1))/24 dev eth0
link set eth0 up
END
    mkdir "/run/devices$node"
    ln -s "/sys/devices/virtual/infiniband/rxe$node" "/run/devices$node"
done

# The kernel does the NICs' work, on the one CPU. It must not wait behind programs that poll.
chrt --fifo --pid 1 "$(grep -l '^ksoftirqd' /proc/[0-9]*/comm | cut -d/ -f3)"

root=$1
mkdir "$root" "$root/dev" "$root/proc" "$root/sys"
set -- /usr/bin/ib_read_lat /usr/bin/ib_write_bw /usr/bin/setpriv /usr/bin/stdbuf /usr/bin/timeout \
    /usr/lib*/coreutils/libstdbuf.so /usr/lib/x86_64-linux-gnu/libibverbs/librxe-*.so
# shellcheck disable=SC2046
cp --parents --dereference "$@" /etc/libibverbs.d/rxe.driver \
    $(ldd "$@" | grep -o '/[^ ]* (0x' | cut -d' ' -f1 | sort -u) "$root"
for folder in dev proc sys; do
    mount --bind "/$folder" "$root/$folder"
done
