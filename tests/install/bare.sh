#!/bin/sh
# Runs the README's two commands on a bare Debian, in a chroot, from a clone of what is committed. It needs root.
#   tests/install/bare.sh FOLDER bookworm|trixie gcc|clang|conda
# With conda, a user who is not root gets everything from environment.yml. FOLDER keeps each suite's base system.
set -eu

base=$1/$2 suite=$2 route=$3
if [ ! -d "$base" ]; then
    mkdir -p "$1" && rm -rf "$base.new"
    debootstrap --variant=minbase "$suite" "$base.new" >/dev/null
    mv "$base.new" "$base"
fi
root=$(mktemp -d "$base.XXXXXX")
trap 'rm -rf --one-file-system "$root"' EXIT
cp -a "$base/." "$root"
cp -L /etc/resolv.conf /etc/hosts "$root/etc"
git clone --quiet "file://$PWD" "$root/home/user/moonshard"

case $route in
conda)
    cp "$(command -v micromamba)" "$root/usr/local/bin"
    install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
    chroot "$root" useradd --home-dir /home/user user
    chroot "$root" chown -R user /home/user
    user=user
    # shellcheck disable=SC2016 # for the shell in the chroot
    commands='micromamba env create --yes --quiet --file environment.yml
        eval "$(micromamba shell hook --shell bash)"; micromamba activate moonshard; make run; make test'
    ;;
*)
    user=root settings=''
    [ "$route" = gcc ] || settings="CC=$route"
    commands="apt-get update -qq; apt-get install -qq make >/dev/null; make run $settings; make test $settings"
    ;;
esac

# The mounts end with their namespace.
# shellcheck disable=SC2016 # for the shell in the namespace
unshare --mount sh -ec 'mount --rbind "$1" "$1"; for part in proc sys dev; do mount --rbind /$part "$1/$part"; done
    exec chroot --userspec="$2" "$1" env -i HOME=/home/user PATH=/usr/local/bin:/usr/bin:/usr/sbin \
        bash -ec "cd ~/moonshard; $3"' sh "$root" "$user:$user" "$commands"
