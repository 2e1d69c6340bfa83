# shellcheck shell=sh
# What the programs of the archive need in their environment, given its folder as $root. It runs no other program but
# Python, and that only if there is one. The archive's own libraries are found through each program's RPATH.
: "${root:?}"

export OPAL_PREFIX="$root" PMIX_INSTALL_PREFIX="$root"
export OPAL_PKGDATADIR="$root/share/openmpi" OPAL_SYSCONFDIR="$root/etc"
export PMIX_PKGDATADIR="$root/share/pmix" PMIX_SYSCONFDIR="$root/etc"
export OMPI_MCA_mca_base_component_path="$root/lib/openmpi" PMIX_MCA_mca_base_component_path="$root/lib/pmix"
export HWLOC_PLUGINS_PATH="$root/lib/hwloc" # has none: the host's belong to another hwloc
export MOONSHARD_MPIRUN="${MOONSHARD_MPIRUN:-$root/bin/mpirun}"
export OMPI_MCA_orte_launch_agent="${OMPI_MCA_orte_launch_agent:-$root/bin/orted}"
export HOME="${HOME:-/}" # Open MPI crashes with neither this nor a line in /etc/passwd
command -v ssh >/dev/null || export OMPI_MCA_plm_rsh_agent="${OMPI_MCA_plm_rsh_agent-}"
if [ ! -f /etc/ssl/certs/ca-certificates.crt ]; then # where the archive's libcurl looks; Red Hat and SUSE differ
    for bundle in /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem; do
        [ ! -f "$bundle" ] || export CURL_CA_BUNDLE="${CURL_CA_BUNDLE:-$bundle}"
    done
fi

add_libraries() {
    for folder; do
        case :${LD_LIBRARY_PATH-}: in
        *:"$folder":*) ;;
        *) [ ! -d "$folder" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder" ;;
        esac
    done
}

# NVIDIA's libraries: the user's own path first, then Python's, which were installed as a matching set, then a
# container's driver and a toolkit.
python_path=$("${PYTHON:-python3}" -c 'import sys; print(":".join(filter(None, sys.path)))' 2>/dev/null </dev/null) || :
while [ -n "$python_path" ]; do
    add_libraries "${python_path%%:*}"/nvidia/*/lib
    case $python_path in *:*) python_path=${python_path#*:} ;; *) python_path='' ;; esac
done
add_libraries /usr/local/nvidia/lib64 "${CUDA_HOME:-/usr/local/cuda}/lib64"
