#!/bin/sh
# Unpacks Debian's arm64 libraries into a folder, for a cross build. The machine's packages and lists stay as they are.
#   tests/aarch64/sysroot.sh FOLDER
set -eu

root=$(realpath -m "$1")
state=$root/var/apt
rm -rf "$root"
mkdir -p "$state/lists/partial" "$state/archives/partial"
: >"$state/status"

# These come with what they depend on. The number in Open MPI's name varies with the release.
libraries='libc6-dev libgomp1 liblua5.4-dev libedit-dev libssl-dev libxxhash-dev libjansson-dev libzip-dev libpcre2-dev
    libutf8proc-dev zlib1g-dev libzstd-dev liblzma-dev libopenblas0-openmp libcriterion3 libfftw3-single3
    ^libopenmpi[0-9]+$'
# These come alone, since they depend on compilers and interpreters.
headers='libopenblas-openmp-dev libcriterion-dev libfftw3-dev libopenmpi-dev libcurl4-openssl-dev libdlpack-dev'

# The hooks would refresh the machine's own catalogues.
cat >"$state/apt.conf" <<END
#clear APT::Architectures;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
APT::Architecture "arm64";
APT::Architectures { "arm64"; };
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
Dir::Cache::pkgcache "pkgcache.bin";
END
arm_apt() { apt-get -c "$state/apt.conf" -qq -y "$@"; }

cd "$state/archives"
arm_apt update
# shellcheck disable=SC2086 # lists of words
{
    arm_apt install --download-only --no-install-recommends $libraries
    arm_apt download $headers
}
printf '%s\n' ./*.deb | xargs -I '{}' dpkg-deb --extract '{}' "$root"
cd "$root"
rm -rf "$state"

# Links by absolute names would lead out of the folder.
find . -lname '/*' | while read -r link; do
    ln -sfnr ".$(readlink "$link")" "$link"
done

# What update-alternatives would have linked.
lib=usr/lib/aarch64-linux-gnu
ln -sfr $lib/openblas-openmp/libopenblas.so* $lib
ln -sfr $lib/openblas-openmp/pkgconfig/openblas.pc $lib/pkgconfig
