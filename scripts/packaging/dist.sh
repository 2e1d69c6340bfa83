#!/bin/sh
# Packs the build with everything that it loads but glibc and NVIDIA's libraries. `make dist` runs it.
#   scripts/packaging/dist.sh FOLDER PROGRAM [CUDA_OBJECT] [TEST_PROGRAM...]
set -eu

folder=$1 moonshard=$2
shift 2
limit=40000000 # bytes, compressed

refuse() {
    echo "dist: $*" >&2
    exit 1
}

# The libraries that files load, leaving out glibc's, as "name path" lines.
closure() {
    ldd "$@" | awk '$2 == "=>" && $1 !~ /^(lib(c|m|dl|rt|pthread|util|resolv|mvec)\.so|ld-linux|\/)/ { print $1, $3 }' |
        sort -u
}

mpi_path() {
    ompi_info --parsable --path "$1" | cut -d: -f3-
}

ldd "$moonshard" | grep -q libopen-pal ||
    refuse "the archive carries Open MPI 4, but $moonshard uses another MPI; build with MPI=ompi-c"
command -v orted >/dev/null || refuse "the archive carries Open MPI 4, and its orted was not found"

name=moonshard-$("$moonshard" --version | cut -d' ' -f2)-linux-$(uname -m)
root=$folder/$name
rm -rf "$root"
mkdir -p "$root/bin" "$root/etc" "$root/libexec/tests" "$root/lib/openmpi" "$root/lib/pmix" \
    "$root/share/openmpi" "$root/share/pmix" "$root/share/licenses" "$root/tests"

# Programs
cp "$moonshard" "$(command -v orted)" "$root/libexec"
cp "$(command -v orterun)" "$root/libexec/mpirun"
for file; do
    case $file in *.so) cp "$file" "$root/libexec" ;; *) cp "$file" "$root/libexec/tests" ;; esac
done
cp scripts/packaging/environment.sh "$root/libexec"
for program in moonshard mpirun orted; do
    install -m 755 scripts/packaging/wrapper.sh "$root/bin/$program"
done

# MPI's plugins. Those for fabrics are left out, since they need the host's own drivers; between GPUs, NCCL uses those.
for plugin in "$(mpi_path pkglibdir)"/mca_*.so; do
    case ${plugin##*/} in
    *_ucx.so | *_ofi.so | *_openib.so | *_psm*.so | *_uct.so | mca_io_romio*) ;;
    mca_atomic_* | mca_memheap_* | mca_scoll_* | mca_spml_* | mca_sshmem_*) ;; # OpenSHMEM's
    *) cp "$plugin" "$root/lib/openmpi" ;;
    esac
done
cp "$(mpi_path pkgdatadir)"/help-*.txt "$root/share/openmpi"
pmix=$(closure "$root"/lib/openmpi/*.so | awk '$1 ~ /^libpmix\.so/ { print $2 }')
if [ -n "$pmix" ]; then
    pmix=$(dirname "$(readlink -f "$pmix")")
    cp "$pmix"/pmix/*.so "$root/lib/pmix"
    cp "$pmix"/../share/pmix/help-*.txt "$root/share/pmix"
fi

# Libraries, with their licences where the packages tell them
curl=$(pkg-config --variable=libdir libcurl)/libcurl.so.4 # `download` loads it on demand
closure "$root"/libexec/moonshard "$root"/libexec/mpirun "$root"/libexec/orted "$curl" \
    "$root"/lib/*/*.so >"$root.libraries"
echo "libcurl.so.4 $curl" >>"$root.libraries"
while read -r library path; do
    [ -f "$path" ] || refuse "$library was not found"
    cp "$path" "$root/lib/$library"
done <"$root.libraries"

if command -v dpkg-query >/dev/null; then
    cut -d' ' -f2 "$root.libraries" | xargs readlink -f | sed 's|^/usr|*|' |
        xargs dpkg-query -S '*/argparse.lua' 2>/dev/null | cut -d: -f1 | sort -u |
        while read -r package; do
            [ ! -f "/usr/share/doc/$package/copyright" ] ||
                cp "/usr/share/doc/$package/copyright" "$root/share/licenses/$package"
        done
fi
rm "$root.libraries"

# An RPATH, unlike a RUNPATH, wins over the LD_LIBRARY_PATH of a host that has its own MPI.
# shellcheck disable=SC2016 # $ORIGIN is for the loader
relocate() {
    path=$1
    shift
    for file; do
        if [ -f "$file" ] && [ "${file%.sh}" = "$file" ]; then
            strip --strip-unneeded "$file"
            patchelf --force-rpath --set-rpath '$ORIGIN'"$path" "$file"
        fi
    done
}
relocate '' "$root"/lib/*
relocate /.. "$root"/lib/*/*
relocate /../lib "$root"/libexec/*
relocate /../../lib "$root"/libexec/tests/*

# Parquet's library finds its own dependency, and has its licence with it.
[ ! -d "${moonshard%/*}/moonshard-parquet" ] || cp -R "${moonshard%/*}/moonshard-parquet" "$root/libexec"

# The GPU check, with what it runs
find tests -path tests/standin -prune -o \( -name '*.lua' -o -name '*.py' -o -name '*.sh' \) \
    -exec cp --parents -t "$root" {} +
ln -s ../tests/node/gpu-check.sh "$root/bin/gpu-check"
cp -R docs "$root"

tar -C "$folder" --owner=0 --group=0 --sort=name -czf "$root.tar.gz" "$name"
bytes=$(wc -c <"$root.tar.gz")
[ "$bytes" -le "$limit" ] || refuse "$root.tar.gz has $bytes bytes, which is over the limit of $limit"
[ -f "$root/libexec/libmoonshard_cuda.so" ] || echo "dist: built without CUDA, so the archive runs only on CPUs" >&2
echo "$root.tar.gz ($((bytes / 1000000)) MB)"
