#!/bin/sh
# Clones what is committed, installs it, deletes the clone and uses what was installed. `make test-install` runs it.
#   tests/install/fresh.sh make|luarocks
set -eu

repository=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset MAKEFLAGS MAKELEVEL # settings still arrive, through the environment

git clone --quiet "file://$repository" "$work/clone"
cd "$work/clone"
if [ "$1" = make ]; then
    make --silent -j"$(nproc)" install PREFIX="$work/prefix" | tail -n 2
    export PKG_CONFIG_PATH="$work/prefix/lib/pkgconfig"
else
    luarocks --lua-version 5.4 --tree "$work/prefix" make | tail -n 2
    PKG_CONFIG_PATH=$(luarocks --lua-version 5.4 --tree "$work/prefix" show --rock-dir moonshard)/c/lib/pkgconfig
    export PKG_CONFIG_PATH
fi
cd "$work"
rm -rf clone

[ -x prefix/bin/moonshard ]
PATH=$work/prefix/bin:$PATH LUA_CPATH="$work/prefix/lib/lua/5.4/?.so" "$repository/tests/install/use.sh"
if [ "$1" = luarocks ]; then
    luarocks --lua-version 5.4 --tree prefix remove moonshard >/dev/null
    left=$(find prefix -name '*moonshard*')
    [ -z "$left" ] || { echo "luarocks remove left: $left" && exit 1; }
fi
