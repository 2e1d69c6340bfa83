#!/bin/sh
# Prints the C file that defines the tables of bindings/lua/sources.h.
#   scripts/packaging/embed.sh ARGPARSE LUA_FILE...
set -eu

echo '#include "bindings/lua/sources.h"'
modules='' scripts='' n=0
for path; do
    n=$((n + 1))
    echo "static const unsigned char text${n}[] = {"
    gzip -9n <"$path" | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g'
    echo '};'
    size=$(wc -c <"$path")
    [ $n -gt 1 ] || path=argparse.lua
    rest="\"$path\", text$n, sizeof text$n, $size}, "
    name=$(echo "${path%.lua}" | sed 's|^scripts/||; s|^stdlib|moonshard|; s|/init$||; s|/|.|g')
    case $path in
    scripts/*) scripts="$scripts{\"$name\", $rest" ;;
    *) modules="$modules{\"$name\", $rest" ;;
    esac
done
echo "const ms_lua_source ms_modules[] = {$modules{0}};"
echo "const ms_lua_source ms_scripts[] = {$scripts{0}};"
