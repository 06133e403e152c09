#!/usr/bin/env bash
# Run a command as one job on Slurm, with a process for each task:
#
#     sbatch --nodes 4 --gpus-per-node 8 --exclusive --mem 0 launch/slurm.sh jfeat train SOURCE --out RUN
#
# Each process uses every device that it can see, so keep one task on each GPU node. Two minutes
# before the time limit the run stops at a checkpoint, and the job requeues itself and resumes.
# From its third try on, it does so only if that try wrote a checkpoint.
#
#SBATCH --job-name=jfeat
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
  echo "usage: sbatch [OPTION...] launch/slurm.sh COMMAND [ARGUMENT...]" >&2
  exit 2
fi

host=127.0.0.1
if [[ $SLURM_JOB_NUM_NODES -gt 1 ]]; then
  host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
export JFEAT_COORDINATOR="$host:$((20000 + SLURM_JOB_ID % 10000))"

JFEAT_PROGRESS=$(mktemp) # process 0 is on this node, and fills the file at each checkpoint
export JFEAT_PROGRESS
trap 'rm -f "$JFEAT_PROGRESS"' EXIT

# srun would give each task one CPU.
tasks=$(((${SLURM_NTASKS:-1} + SLURM_JOB_NUM_NODES - 1) / SLURM_JOB_NUM_NODES))
cpus=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / tasks))}

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM # when preempted, outlive the tasks so that they can save

# shellcheck disable=SC2016 # each task expands these for itself
srun --kill-on-bad-exit=1 --cpus-per-task="$cpus" \
  bash -c 'JFEAT_PROCESSES=$SLURM_NTASKS JFEAT_PROCESS=$SLURM_PROCID exec "$@"' task "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
  wait "$step" || true # a signal ends the wait, not the step
done
status=0
wait "$step" || status=$?
if $out_of_time && [[ $status -ne 0 ]]; then
  if [[ -s $JFEAT_PROGRESS || ${SLURM_RESTART_COUNT:-0} -lt 2 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "launch/slurm.sh: this try wrote no checkpoint; ask for more --time" >&2
  fi
fi
exit "$status"
