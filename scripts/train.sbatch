#!/bin/bash
# Trains across as many time limits as it takes. Shortly before each, the job saves and queues itself again.
#   sbatch [SLURM OPTIONS] train.sbatch [--restarts N [--min-ranks M]] FOLDER SCRIPT [FLAGS...]
#   sbatch --nodes 2 --ntasks-per-node 8 --cpus-per-task 8 --gpus-per-node 8 \
#       train.sbatch runs/gpt pretrain_gpt --tp 8 --bf16
# Without --cpus-per-task, Slurm gives a rank one core for all its threads, NCCL's and the tokenizer's too.
# Every node must see FOLDER. For a build with MPICH, set SLURM_MPI_TYPE=pmi2.
# With --restarts, a job that loses a rank or a node goes on from its newest save, on the nodes that are left.
#
#SBATCH --job-name=moonshard
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -u

usage='usage: sbatch train.sbatch [--restarts N [--min-ranks M]] FOLDER SCRIPT [FLAGS...]'
restarting=()
while :; do
    case ${1:-} in
    --restarts=* | --min-ranks=*) restarting+=("$1") && shift ;;
    --restarts | --min-ranks) restarting+=("$1" "${2:?$usage}") && shift 2 ;;
    -*) echo "$usage" >&2 && exit 2 ;;
    *) break ;;
    esac
done
folder=${1:?$usage} script=${2:?$usage}
shift 2
for flag; do
    case $flag in --load | --load=* | --save | --save=*)
        echo "Remove $flag: this script sets --load and --save, so that a requeued job resumes. To start from a" \
            "model, give --pretrained-checkpoint MODEL." >&2
        exit 2
        ;;
    esac
done
socket=/tmp/moonshard-$SLURM_JOB_ID.socket
mkdir -p -- "$folder" || exit
echo "Job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)). For a prompt on it:"
echo "  srun --jobid $SLURM_JOB_ID --overlap -N 1 -n 1 -w $SLURMD_NODENAME --pty moonshard attach $socket"

# The allocation, as a:8,b:8. Slurm writes its tasks as in 8(x2),4.
list_hosts() {
    local nodes groups group times hosts=()
    mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    IFS=, read -ra groups <<<"$SLURM_TASKS_PER_NODE"
    for group in "${groups[@]}"; do
        [[ $group =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]] || return
        for ((times = 10#${BASH_REMATCH[3]:-1}; times > 0; times--)); do
            hosts+=("${nodes[${#hosts[@]}]}:${BASH_REMATCH[1]}")
        done
    done
    (IFS=, && echo "${hosts[*]}")
}

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}
if [ ${#restarting[@]} = 0 ]; then
    run=(srun --mpi="$SLURM_MPI_TYPE" --kill-on-bad-exit moonshard run)
else # moonshard calls srun for each start
    allocation=$(list_hosts) || { echo "Cannot read this job's nodes and SLURM_TASKS_PER_NODE." >&2 && exit 1; }
    run=(env MOONSHARD_MPIRUN=srun moonshard run "${restarting[@]}" --hosts "$allocation")
fi

# srun passes SIGUSR1 to the ranks, which finish their step, save and exit with 0, or with 75 before an export.
out_of_time=false
trap 'out_of_time=true; kill -USR1 $!' USR1
trap : TERM # after scancel or preemption, wait for the ranks to save

"${run[@]}" --listen "$socket" "$script" --save "$folder/checkpoint" --load "$folder/checkpoint" \
    --save-interval 1000 --metrics "$folder/metrics.jsonl" --tensorboard-dir "$folder/tensorboard" "$@" &

# A signal ends `wait` early. Once srun is gone, `wait` gives its exit code.
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
code=$?
[ $code = 0 ] || [ $code = 75 ] || exit $code

if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
fi
