#!/bin/bash
# One scheme on each of six GPUs, all filling one study directory on a shared file system:
#
#     make setup
#     sbatch recipes/launch/study.sbatch
#     .venv/bin/alignment-lab report runs/llama-7b     # afterwards, for one report of all six
#
# A job that is pre-empted is queued again, and goes on from where it was.
#SBATCH --job-name=alignment-lab
#SBATCH --array=0-5
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

schemes=(sft-format sft-choice sft-mixed dpo-format dpo-choice dpo-mixed)
srun .venv/bin/alignment-lab study llama-7b "schemes=${schemes[$SLURM_ARRAY_TASK_ID]}"
