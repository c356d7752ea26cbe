#!/usr/bin/env bash
# One run on all the GPUs of a Slurm job. Submit it from the checkout, after launch/setup.sh.
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 launch/slurm.sh \
#       --config=configs/raf.py:recipe=paper --workdir=runs/raf
#SBATCH --cpus-per-task=8
#SBATCH --requeue
source launch/setup.sh
coordinator_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RANKMATCH_COORDINATOR=$coordinator_host:$((20000 + SLURM_JOB_ID % 10000))
# In Slurm 22.05 to 23.11, srun does not inherit the job's number of cores.
exec srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -m rankmatch_jax.main "$@"
