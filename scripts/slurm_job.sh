#!/bin/bash
# Usage, with fieldflow's environment active:
#     sbatch scripts/slurm_job.sh CONFIG FOLDER [--set key.path=value ...]
# Five minutes before the time limit the run saves and stops, and the job puts itself back in the
# queue. FOLDER must be on a file system that all the nodes share.
#SBATCH --job-name=fieldflow
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

config=$1 folder=$2
shift 2
if [[ -e $folder/config.yaml ]]; then
    command=(resume "$folder")  # its config.yaml has the --set changes
else
    command=(run "$config" --out "$folder" "$@")
fi

# This script runs on the job's first node, and so does rank 0.
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
export SRUN_CPUS_PER_TASK=$OMP_NUM_THREADS  # srun does not inherit it in Slurm 22.05 and 23.02

# fieldflow refuses to run if LOCAL_WORLD_SIZE exceeds the GPUs that a rank sees. Where Slurm binds
# each rank to a part of the node's GPUs, only that part of the node's ranks compete for them.
export NODE_GPUS=${SLURM_GPUS_ON_NODE:-0}
rank='
    IFS=, read -ra ranks <<< "$SLURM_GTIDS"
    IFS=, read -ra seen <<< "${CUDA_VISIBLE_DEVICES:-}"
    rivals=${#ranks[@]}
    if ((0 < ${#seen[@]} && ${#seen[@]} < NODE_GPUS)); then
        rivals=$(((rivals * ${#seen[@]} + NODE_GPUS - 1) / NODE_GPUS))  # rounded up
    fi
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=$rivals
    exec python -m fieldflow "$@"
'

# srun starts the ranks itself, since torchrun would hide their exit status.
# The reason for a stop is read from the ranks' own words, since a full disk records nothing.
shopt -s lastpipe
worth_requeuing=false
srun bash -c "$rank" fieldflow "${command[@]}" 2>&1 | while IFS= read -r line; do
    printf '%s\n' "$line"
    case $line in
        # The next try would get no farther. Nor would it after a failed write or a lost rank.
        *"No new work was saved"*) ;;
        *"stopped: received SIG"* | *"stopped: reached wall_seconds"*) worth_requeuing=true ;;
    esac
done
status=${PIPESTATUS[0]}

if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 100)) && $worth_requeuing; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
