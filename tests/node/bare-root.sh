#!/bin/sh
# Runs a command of an unpacked archive, which it sees as "/some where", on a host with nothing but glibc and sh: no
# other library or program, no /etc, no environment, and no network but loopback.
#   tests/node/bare-root.sh UNPACKED_ARCHIVE PROGRAM [ARGS...]
set -eu

if [ "$1" != --inside ]; then
    root=$(mktemp -d)
    trap 'rmdir "$root"' EXIT
    user=--map-root-user
    [ "$(id -u)" != 0 ] || user=
    unshare $user --mount --net --pid --fork --kill-child "$0" --inside "$root" "$@"
    exit
fi

root=$2 archive=$3 program=$4
shift 4
mount -t tmpfs tmpfs "$root"
mkdir -p "$root/bin" "$root/dev/shm" "$root/proc" "$root/sys" "$root/tmp" "$root/some where"
cp /bin/sh "$root/bin"
glibc=$(dirname "$(ldd /bin/sh | awk '$1 == "libc.so.6" { print $3 }')")
cp --parents "$(ldd /bin/sh | awk '$1 ~ /^\// { print $1 }')" "$glibc/libc.so.6" "$glibc/libm.so.6" "$root"
for device in null zero urandom; do
    touch "$root/dev/$device"
    mount --bind "/dev/$device" "$root/dev/$device"
done
mount -t proc proc "$root/proc"
mount --rbind /sys "$root/sys"
mount --bind -o ro "$archive" "$root/some where"
ip link set lo up
env -i "$(PATH=$PATH:/usr/sbin command -v chroot)" "$root" "/some where/$program" "$@"
