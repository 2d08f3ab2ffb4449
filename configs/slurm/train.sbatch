#!/usr/bin/env bash
# Runs a whole job in one allocation, and has it requeued until it ends. See docs/clusters.md.
#
#   sbatch --nodes=18 --gpus-per-node=8 --time=24:00:00 configs/slurm/train.sbatch job.toml [flags]
#
# In an array, each %a in the arguments becomes the element's index.
#
#SBATCH --job-name=titan-elastic
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
fi
controller=
# Only this shell gets the warning. The controller gets a SIGTERM itself, and needs time to save.
trap 'kill -USR1 "$controller"' USR1
trap : TERM

# A controller that was killed or has left is run again, and adopts the job.
for _ in 1 2 3 4 5; do
  titan-elastic run --requeue "$@" --fault_tolerance.launcher=slurm &
  controller=$!
  while kill -0 "$controller" 2>/dev/null; do
    wait "$controller"
  done
  wait "$controller"
  code=$?
  ((code == 3 || code == 137)) || break
done
exit "$code"
