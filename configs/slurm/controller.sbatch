#!/usr/bin/env bash
# Runs a job's controller as a SLURM job that comes back by itself. See docs/clusters.md.
#
#   sbatch configs/slurm/controller.sbatch job.toml [--section.key value ...]
#
#SBATCH --job-name=titan-elastic-controller
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60

own_job=$SLURM_JOB_ID
# Each worker gets a SLURM job of its own, so that it does not end with this one.
unset SLURM_JOB_ID
# The warning before the time limit ends the `wait`.
trap : USR1

titan-elastic run --leave-on-sigterm "$@" &
wait $!
code=$?
# The controller has left, was killed, or is out of time. Any other error would only come again.
if ((code == 3 || code == 137 || code == 138)); then
  scontrol requeue "$own_job"
fi
exit "$code"
