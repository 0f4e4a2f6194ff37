#!/usr/bin/env bash
# GPT-2 small (d12) at 128K context on two machines with 8 GPUs each. From the top of the checkout:
#
#   make DEVICE=cuda
#   sbatch scripts/train_slurm.sh -i shards -o runs/d12 --resume
#
# Ulysses groups are neighbouring ranks, so their all-to-alls stay on NVLink inside a machine. Only
# the ring, whose transfers hide behind attention, crosses the network. Ulysses 4 divides d12's 12
# heads evenly; for d24's 16, add `-e d24 --ulysses 8`.
#
#SBATCH --job-name=gpt_cp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
ranks=${SLURM_NTASKS:?start this with sbatch}

# When Slurm cancels a job, mpirun gets a SIGTERM of its own. With this, version 4 lets the ranks save.
export OMPI_MCA_odls_base_sigkill_timeout=${OMPI_MCA_odls_base_sigkill_timeout:-30}

# Slurm sends SIGUSR1 five minutes before the limit, and the ranks then save and exit with 75. Where
# Slurm has PMIx, `srun --mpi=pmix --kill-on-bad-exit` can replace mpirun.
# shellcheck source=scripts/mpirun.sh
. scripts/mpirun.sh "$ranks" "${TRAINER:-./train_gpt_cp}" \
    -e d12 -t 128K -d 512K --rope-theta 1e6 --cp "$ranks" --cp-scheme ring --ulysses 4 -z 1 \
    -l 6e-4 -u 700 "$@" </dev/null || status=$?

# --requeue above only allows this. Without --resume, the new job could not continue the run.
if ((status == 75 && !cancelled)) && [[ " $* " == *" --resume "* || " $* " == *" -y 1 "* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
