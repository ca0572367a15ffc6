#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and runs epstress there. The job's exit code is the verdict's.
#   sbatch cluster/epstress.sbatch run two-hosts-rdma --out /shared/epstress
# `ray` and `epstress` must be on every node's PATH. Linted, NOT RUN under Slurm.
#SBATCH --job-name=epstress
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --signal=B:TERM@60
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch epstress.sbatch run SCENARIO --out DIR_OR_URI" >&2; exit 2; }

# A batch script runs on the first node of its allocation, which becomes the head.
head=$SLURMD_NODENAME
port=${RAY_PORT:-6379}
export RAY_ADDRESS=$head:$port
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# Ray ends with the steps that hold it. Other Ray clusters on these nodes are left alone.
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT
# RDMA needs each node's own memlock limit, not that of the node where sbatch was called.
start=(srun --ntasks-per-node=1 --cpu-bind=none --propagate=NONE --kill-on-bad-exit=0)
"${start[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --block --head --port="$port" --include-dashboard=false &
steps+=($!)
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    "${start[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
        ray start --block --address="$RAY_ADDRESS" &
    steps+=($!)
fi

# `doctor` and `isolate` take the hosts that are there, so all must have joined.
joined='
import sys, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)'
timeout 300 python3 -c "$joined" "$SLURM_JOB_NUM_NODES" ||
    { echo "Ray did not start on all $SLURM_JOB_NUM_NODES nodes" >&2; exit 3; }

epstress "$@" &
driver=$!
# Before the time limit, the run is stopped in order and recorded as interrupted.
trap 'kill "$driver"; wait "$driver"; exit' TERM
wait "$driver"
