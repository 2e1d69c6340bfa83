#!/bin/sh
# Finds what is missing for a goal, and names it or installs it with apt.
#   scripts/setup.sh check|install build|test|test-full|lint|dist|bench|fuzz|rock|published|bare|aarch64
#   scripts/setup.sh lua         the name of Lua 5.4's program and pkg-config file
#   scripts/setup.sh argparse    the path of argparse.lua, or nothing
# MPI and BLAS in the environment are the pkg-config names that the build uses.
set -eu

action=$1 goal=${2-}
packages='' compiler=${CC:-cc}

# Debian puts the version in the name. conda-forge and Fedora do not.
lua=lua5.4
if ! pkg-config --exists $lua 2>/dev/null && pkg-config --exists 'lua >= 5.4 lua < 5.5' 2>/dev/null; then
    lua=lua
fi

# conda-forge has it only as a part of LuaRocks, whose authors maintain it.
find_argparse() {
    for file in "$($lua -e 'print(package.searchpath("argparse", package.path) or "")' 2>/dev/null)" \
        "${CONDA_PREFIX-}"/share/lua/*/luarocks/vendor/argparse.lua; do
        [ ! -f "$file" ] || { echo "$file" && break; }
    done
}

case $action in
lua) echo $lua && exit ;;
argparse) find_argparse && exit ;;
esac

# Asks without trying, since a cluster reports a user who tries.
may_use_apt() {
    command -v apt-get >/dev/null || return 1
    case $(command -v "${compiler%% *}") in "${CONDA_PREFIX:-none}"/*) return 1 ;; esac # it cannot see apt's packages
    [ "$(id -u)" != 0 ] || return 0
    command -v sudo >/dev/null && { id -Gn | grep -qwE 'sudo|admin|wheel' || sudo -nl apt-get >/dev/null 2>&1; }
}

need_program() { command -v "$1" >/dev/null || packages="$packages $2"; }
need_library() { pkg-config --exists "$1" 2>/dev/null || packages="$packages $2"; }
need_header() { echo "#include <$1>" | $compiler -E - >/dev/null 2>&1 || packages="$packages $2"; }

case $compiler in
*clang*)
    clang=${compiler##*[ /]}
    need_program "${compiler##* }" "$clang"
    need_header omp.h "libomp${clang#clang}-dev"
    ;;
*) need_program "${compiler%% *}" build-essential ;;
esac
need_program pkg-config pkg-config
need_program $lua lua5.4
need_library $lua liblua5.4-dev
need_library libedit libedit-dev
need_library libcurl libcurl4-openssl-dev
need_library libcrypto libssl-dev
need_library libxxhash libxxhash-dev
need_library jansson libjansson-dev
need_library libzip libzip-dev
need_library libpcre2-8 libpcre2-dev
need_library libutf8proc libutf8proc-dev
need_library zlib zlib1g-dev
need_library libzstd libzstd-dev
need_library liblzma liblzma-dev
need_header dlpack/dlpack.h libdlpack-dev
[ -n "$(find_argparse)" ] || packages="$packages lua-argparse"
case ${MPI:-ompi-c} in
ompi-c) need_library ompi-c 'libopenmpi-dev openmpi-bin' ;;
mpich) need_library mpich 'libmpich-dev mpich' ;;
esac
case ${BLAS:-openblas} in
openblas) need_library openblas libopenblas-openmp-dev ;;
esac
if [ "$goal" = dist ]; then
    need_program patchelf patchelf
elif [ "$goal" = bench ]; then
    python3 -c 'import ensurepip' 2>/dev/null || packages="$packages python3-venv"
    need_program python3-config python3-dev # torch.compile includes Python.h
elif [ "$goal" = fuzz ]; then
    need_program clang clang
    find "$(clang -print-resource-dir 2>/dev/null)" -name 'libclang_rt.fuzzer*' 2>/dev/null | grep -q . ||
        packages="$packages libclang-rt-dev"
elif [ "$goal" = published ]; then
    need_program /usr/bin/time time
elif [ "$goal" = rock ]; then
    need_program git git
    need_program luarocks luarocks
elif [ "$goal" = bare ]; then
    need_program git git
    need_program debootstrap debootstrap
elif [ "$goal" = aarch64 ]; then
    need_program aarch64-linux-gnu-gcc 'gcc-aarch64-linux-gnu libc6-dev-arm64-cross'
    need_program qemu-aarch64 qemu-user
elif [ "$goal" != build ]; then
    need_library fftw3f libfftw3-dev
    need_program patchelf patchelf
    need_program c++ g++
    need_program zstd zstd
    need_program xz xz-utils
    if may_use_apt; then # the tests that need these are skipped without them
        need_library criterion libcriterion-dev
        need_program ip iproute2
        [ -d /usr/share/i18n/locales ] || packages="$packages locales"
    fi
fi
if [ "$goal" = test-full ]; then
    need_program gfortran gfortran
    need_program cmake cmake
    need_program zsh zsh
elif [ "$goal" = lint ]; then
    need_program clang-format clang-format
    need_program clang-tidy 'clang-tidy libomp-dev'
    need_program luacheck lua-check
    need_program shellcheck shellcheck
fi

[ -n "$packages" ] || exit 0
if [ "$action" = check ] || ! may_use_apt; then
    echo "Missing packages, by their Debian and Ubuntu names:$packages" >&2
    if may_use_apt; then
        echo "Install them with: scripts/setup.sh install $goal" >&2
    else
        echo "Have them installed, or get what the build needs from conda-forge, which takes no root:" >&2
        echo "  conda env create -f environment.yml && conda activate moonshard" >&2
    fi
    exit 1
fi

sudo=''
[ "$(id -u)" = 0 ] || sudo=sudo
echo "Installing with ${sudo:+sudo }apt-get:$packages"
$sudo apt-get update -qq
# shellcheck disable=SC2086 # a list of words
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
