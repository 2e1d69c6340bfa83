#!/bin/bash
# The programs that the guides call, by the name of the link to this file. All work stays on this machine.
set -eu
program=$BUILT/moonshard

case ${0##*/} in
moonshard)
    if [[ $1 == download && -v MOCK_MODELS ]]; then
        cd "$CHECKOUT"
        MOCK_FOLDER=$MOCK_MODELS/$2 MOCK_COMMIT=$(printf %040d 1) \
            exec "$BUILT/tests/hub_server" tests/hub/mock.lua "$program" "$@"
    fi
    for word; do
        [[ $word =~ ^[a-z_]+$ ]] || continue
        name=FLAGS_$word
        read -ra flags <<<"${!name-}"
        set -- "$@" "${flags[@]}"
    done
    exec "$program" "$@"
    ;;
make) # The build is done, and `make test` must not run the test that has called it.
    PATH=${PATH#*"${0%/*}":} MAKEFLAGS='' exec make -C "$CHECKOUT" SETUP=: BUILD_NOW=: BUILD="$BUILT" \
        PROGRAM="${0%/*}/moonshard" LUA_TESTS=tests/manual/pytorch_test.lua TEST_PROGRAMS= ONLY= JOBS=1 "$@"
    ;;
sbatch) # It waits for the job, which gets two nodes of one task each.
    while [[ $1 == --* ]]; do shift 2; done
    SLURM_JOB_ID=$$ SLURMD_NODENAME=node01 SLURM_JOB_NODELIST='node[01-02]' SLURM_TASKS_PER_NODE='1(x2)' exec bash "$@"
    ;;
scontrol)
    [[ $* == 'show hostnames node[01-02]' ]] && printf '%s\n' node01 node02
    ;;
srun)
    ranks=2
    while [[ $1 == -* ]]; do
        [[ $1 != -n ]] || { ranks=$2 && shift; }
        shift
    done
    unset MOONSHARD_MPIRUN "${!SLURM_@}"
    exec "$program" launch -n "$ranks" "$@"
    ;;
ssh) # -t HOST COMMAND...
    exec "${@:3}"
    ;;
esac
