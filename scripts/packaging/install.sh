#!/bin/sh
# Installs the build, or removes the same files. scripts/packaging/install.mk gives the settings in the environment.
#   scripts/packaging/install.sh install|uninstall
set -eu

action=$1
: "${DESTDIR=}" "${PREFIX?}" "${BINDIR:?}" "${LIBDIR:?}" "${INCLUDEDIR:?}" "${DATADIR:?}" "${LUA_CMODDIR:?}"
: "${BUILD:?}" "${VERSION:?}" "${SONAME:?}" "${LUA:?}" "${MPI:?}" "${LIBS:?}" "${WITH_CUDA?}"
umask 022

for folder in "$BINDIR" "$LIBDIR" "$INCLUDEDIR" "$DATADIR" "$LUA_CMODDIR"; do
    case $folder in
    /*) ;;
    *)
        echo "$action: '$folder' is not an absolute path; give a PREFIX such as \"\$HOME/.local\"" >&2
        exit 1
        ;;
    esac
done

# put MODE FILE PATH. `install` makes a new file, so a job that runs the old one goes on.
put() {
    if [ "$action" = install ]; then install -D -m "$1" "$2" "$DESTDIR$3"; else rm -f "$DESTDIR$3"; fi
}

# put_all FOLDER FILE...
put_all() {
    into=$1
    shift
    for file; do
        [ ! -f "$file" ] || put 644 "$file" "$into/${file##*/}"
    done
}

# refer TARGET PATH makes a relative link, so that the prefix can move. LuaRocks moves the links alone.
refer() {
    rm -f "$DESTDIR$2"
    [ "$action" = install ] || return 0
    mkdir -p "$DESTDIR${2%/*}"
    if [ -n "${ABSOLUTE_LINKS-}" ]; then
        ln -s "$1" "$DESTDIR$2"
    else
        ln -s "$(realpath -m --relative-to="$DESTDIR${2%/*}" "$DESTDIR${1%/*}")/${1##*/}" "$DESTDIR$2"
    fi
}

escaped() {
    printf '%s\n' "$1" | sed "s/[ \"'#\\]/\\\\&/g"
}

# shellcheck disable=SC2016 # the variables in braces are pkg-config's
pkg_config_file() {
    case $LIBDIR in /lib* | /usr/lib*) rpath='' ;; *) rpath='-Wl,-rpath,${libdir} ' ;; esac
    cat <<END
prefix=$(escaped "$PREFIX")
libdir=$(escaped "$LIBDIR")
includedir=$(escaped "$INCLUDEDIR")
datadir=$(escaped "$DATADIR/moonshard")

Name: Moonshard
Description: Trains neural networks across MPI ranks from Lua
Version: $VERSION
Requires: $LUA $MPI
Cflags: -I\${includedir} -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX
Libs: -L\${libdir} $rpath-lmoonshard -lm
Libs.private: $LIBS -fopenmp
END
}

cmake_file() {
    headers=$(realpath -m --relative-to="$DESTDIR$cmake" "$DESTDIR$INCLUDEDIR" | sed 's/[\\"$]/\\&/g; s/[\\&|]/\\&/g')
    sed "s|@INCLUDEDIR@|$headers|; s|@VERSION@|$VERSION|; s|@SONAME@|$SONAME|; s|@MPI@|${MPI##*/}|" \
        "scripts/packaging/$1.in"
}

# A page's commands and links lead to what is installed. A link to other source becomes its text and its path.
manual=$DATADIR/doc/moonshard
installed_page() {
    quoted=$(printf '%s\n' "$manual" | sed 's/[^[:alnum:]/._-]/\\&/g' | sed 's/[\\&|]/\\&/g')
    sed -E "s|cat docs/|cat $quoted/|g
        s|\]\(\.\./scripts/examples|](../../moonshard/examples|g; s|\]\(\.\./scripts|](../../moonshard/scripts|g
        s|\[([^]]*)\]\(\.\./([^.][^)#]*)[^)]*\)|\1 (\`\2\` in the source)|g" "$1"
}

# The library and the program each look for the CUDA back end beside themselves.
library=$LIBDIR/libmoonshard.so.$VERSION own=$LIBDIR/moonshard data=$DATADIR/moonshard cmake=$LIBDIR/cmake/Moonshard
put 755 "$BUILD/libmoonshard.so" "$library"
put 644 "$BUILD/libmoonshard.a" "$LIBDIR/libmoonshard.a"
put 755 "$BUILD/moonshard" "$own/moonshard"
refer "$library" "$LIBDIR/$SONAME"
refer "$LIBDIR/$SONAME" "$LIBDIR/libmoonshard.so"
refer "$LIBDIR/$SONAME" "$LUA_CMODDIR/moonshard.so"
refer "$own/moonshard" "$BINDIR/moonshard"
rm -f "$DESTDIR$LIBDIR/libmoonshard_cuda.so" "$DESTDIR$own/libmoonshard_cuda.so" # another build's would not match
if [ -n "$WITH_CUDA" ]; then
    put 755 "$BUILD/libmoonshard_cuda.so" "$LIBDIR/libmoonshard_cuda.so"
    refer "$LIBDIR/libmoonshard_cuda.so" "$own/libmoonshard_cuda.so"
fi

# They look for Parquet's library there too. One that is installed stays if this build has none.
parquet=moonshard-parquet
if [ "$action" = uninstall ] || [ -d "$BUILD/$parquet" ]; then
    rm -rf "${DESTDIR}${LIBDIR:?}/$parquet" "${DESTDIR}${own:?}/$parquet"
    [ "$action" = uninstall ] || cp -R --no-preserve=mode "$BUILD/$parquet" "$DESTDIR$LIBDIR"
    refer "$LIBDIR/$parquet" "$own/$parquet"
fi

put_all "$INCLUDEDIR" bindings/embed/moonshard*.h bindings/fortran/*
pkg_config_file | put 644 /dev/stdin "$LIBDIR/pkgconfig/moonshard.pc"
for name in MoonshardConfig.cmake MoonshardConfigVersion.cmake; do
    cmake_file $name | put 644 /dev/stdin "$cmake/$name"
done
put_all "$DATADIR/man/man1" docs/moonshard.1
put 644 scripts/packaging/bash-completion.sh "$DATADIR/bash-completion/completions/moonshard"
put 644 scripts/packaging/zsh-completion.zsh "$DATADIR/zsh/site-functions/_moonshard"
put_all "$manual" docs/*.svg
for page in docs/*.md; do
    installed_page "$page" | put 644 /dev/stdin "$manual/${page##*/}"
done
put_all "$data/scripts" scripts/*.lua scripts/*.sbatch
put_all "$data/examples" scripts/examples/*
put_all "$data/examples/advection" scripts/examples/advection/*
put 644 "$BUILD/definitions/moonshard.lua" "$data/definitions/moonshard.lua"

if [ "$action" = uninstall ]; then
    for folder in "$own" "$cmake" "$data/scripts" "$data/examples/advection" "$data/examples" "$data/definitions" \
        "$data" "$manual"; do
        [ ! -d "$DESTDIR$folder" ] || rmdir --ignore-fail-on-non-empty "$DESTDIR$folder"
    done
else
    echo "Installed $DESTDIR$BINDIR/moonshard $VERSION, with its libraries in $DESTDIR$LIBDIR"
    [ -n "$WITH_CUDA" ] || echo "It has no GPU back end, because nvcc was not found or CUDA is no"
fi
