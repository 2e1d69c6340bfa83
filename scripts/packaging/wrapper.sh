#!/bin/sh
# Runs the program of this name in libexec, wherever the archive was unpacked. A symbolic link to this file works too.
self=$0
[ ! -L "$self" ] || self=$(readlink -f "$self")
case $self in */*) ;; *) self=./$self ;; esac
root=$(CDPATH='' cd -P -- "${self%/*}/.." && pwd) || exit
# shellcheck source=scripts/packaging/environment.sh
. "$root/libexec/environment.sh"
exec "$root/libexec/${self##*/}" "$@"
