#!/usr/bin/env bash
# From a checkout that every node sees: sbatch cluster/slurm.sbatch MODEL --gpus 8 --replicas 2
#SBATCH --job-name=oarlock
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail
scripts/setup

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${nodes[0]}:6379  # This script runs on the first node too.

# cluster/launch prints one line once its host is in the cluster. Slurm stops it when the job ends.
launch() {
  local node=$1 output
  shift
  exec {output}< <(srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" cluster/launch "$@" --address "$node")
  read -r -u "$output"
}

launch "${nodes[0]}" head
for node in "${nodes[@]:1}"; do
  launch "$node" worker --head "$head"
done
exec scripts/oarlock serve "$@" --ray-address "$head"
