#!/usr/bin/env bash
# The tasks of a Slurm array share a sweep. Submit it from the checkout, after launch/setup.sh.
#   sbatch --array=1-8 launch/slurm_sweep.sh --config=configs/sweeps/clss_ixi.py --workdir=runs/ixi
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
source launch/setup.sh
exec python -m rankmatch_jax.sweep "$@"
