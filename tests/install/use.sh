#!/bin/sh
# Uses an installation as its user would, with nothing from the checkout. The environment finds it: PATH,
# PKG_CONFIG_PATH and LUA_CPATH.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME="$work/cache" OMP_NUM_THREADS=1 MOONSHARD_DEVICE=cpu
unset LD_LIBRARY_PATH
lua=${LUA:-lua5.4}

step() {
    printf '%s: ' "$1"
    shift
    "$@" >log 2>&1 || {
        echo FAILED
        cat log
        exit 1
    }
    echo ok
}

# pkg-config escapes its words for a shell.
compile() {
    eval "\"\$@\" $(pkg-config --cflags --libs moonshard)"
}

trains() {
    moonshard run -n 2 pretrain_gpt --tp 2 --device cpu --num-layers 1 --seq-length 16 --train-iters 40 --lr 0.01 \
        --eval-iters 0 --sample-length 0 --metrics metrics.jsonl &&
        sed -n '1p;$p' metrics.jsonl | awk '{ loss[NR] = $4 + 0 } END { exit !(loss[2] > 0 && loss[2] < loss[1] - 1) }'
}

hello() {
    compile "$@" -o hello && [ "$(./hello)" = 6.0 ]
}

hello_static() {
    archive=$(pkg-config --variable=libdir moonshard)/libmoonshard.a
    eval "cc hello.c -o hello $archive $(pkg-config --static --cflags --libs moonshard | sed 's/-lmoonshard//')" &&
        [ "$(./hello)" = 6.0 ] && ! ldd hello | grep libmoonshard
}

custom_op() {
    compile cc -shared -fPIC softsign.c -o softsign.so &&
        LUA_CPATH="./?.so;$LUA_CPATH" moonshard run softsign_train.lua &&
        LUA_CPATH="./?.so;$LUA_CPATH" "$lua" softsign_train.lua
}

heat() {
    compile cc -O2 heat.c -o heat && moonshard launch -n 3 ./heat heat.lua
}

stock_lua() {
    sum='local ms = require "moonshard" ms.init {} ms.print(ms.all_reduce(ms.tensor(ms.rank() + 1)):item())'
    [ "$("$lua" -e "$sum")" = 1.0 ] && [ "$(moonshard launch -n 2 "$lua" -e "$sum")" = 3.0 ]
}

eval "cp -R $(pkg-config --variable=datadir moonshard)/examples/* ."
step 'pretrain_gpt trains on two ranks' trains
step 'hello.c' hello cc hello.c
step 'hello.c as C++' hello c++ -x c++ hello.c
step 'hello.c with the static library' hello_static
step 'softsign.c, under moonshard and lua5.4' custom_op
step 'heat.c on three ranks' heat
step 'require "moonshard" in lua5.4, on one and two ranks' stock_lua
