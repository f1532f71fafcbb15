#!/bin/bash
#SBATCH --job-name=ddp-workers
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@150
#
# Lends an allocation's GPUs to a running cluster: sbatch slurm.sh worker.yaml
# Before the time limit the workers drain, and their jobs go on elsewhere.
set -eu

exec srun bash -c 'exec ddp-worker --config "$0" --name "slurm-$SLURM_JOB_ID-$SLURM_PROCID"' \
  "${1:?name a config file with coordinator, ca and token-file}"
