#!/usr/bin/env bash
# sbatch gemma_8gpu.sbatch data.train=qa/ out=runs/gemma
# Submit it again with the same arguments to resume.
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300

# torchrun kills its workers 30 s after SIGTERM by default, which may be before their step is saved.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --standalone --nproc-per-node 8 -m ctx_to_lora train experiment=gemma_8gpu "$@"
