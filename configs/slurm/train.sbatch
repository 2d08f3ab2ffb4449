#!/usr/bin/env bash
# Runs a whole job in one allocation, and has it requeued until it ends. See docs/clusters.md.
#
#   sbatch --nodes=18 --gpus-per-node=8 --time=24:00:00 configs/slurm/train.sbatch job.toml [flags]
#
# In an array, each %a in the arguments becomes the element's index.
#
#SBATCH --job-name=titan-elastic
#SBATCH --exclusive
#SBATCH --mem=0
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

# A controller that has left, crashed or was killed is run again, and adopts the job.
for try in 1 2 3 4 5; do
  titan-elastic run --requeue "$@" --fault_tolerance.launcher=slurm &
  controller=$!
  while kill -0 "$controller" 2>/dev/null; do
    wait "$controller"
  done
  wait "$controller"
  code=$?
  ((code == 3 || code == 134 || code == 137 || code == 139)) || break
done
# If that was refused, as after an edit of the TOML, an interim controller still has the job.
while ((try > 1)) && squeue --steps --noheader --jobs="$SLURM_JOB_ID" --format=%j |
  grep -qx titan-elastic; do
  sleep 30
done
exit "$code"
