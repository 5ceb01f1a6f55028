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

# srun starts the ranks itself, since torchrun would hide their exit status.
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m fieldflow "$@"' \
    fieldflow "${command[@]}"
status=$?

# A full disk or a lost rank also gives 75, and would do so again at once.
outcome=$(grep '"outcome"' "$folder/run.json" | tail -n 1)
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 100)) && [[ $outcome =~ received|wall_seconds ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
