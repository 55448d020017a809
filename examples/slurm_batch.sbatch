#!/bin/bash
#SBATCH --job-name=vllm-rocm
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A batch file on one node, with no network and no root. If the job is stopped or requeued, it goes
# on where it was, unless the model has changed. Beforehand, on a machine with a network:
#
#   apptainer build vllm-rocm.sif docker-daemon://vllm_rocm:latest
#   hf download Qwen/Qwen3-32B --local-dir model
#
# Then, from the folder that holds those and in.jsonl:  sbatch slurm_batch.sbatch
set -euo pipefail

# Ray's sockets need a short path on a local disk.
scratch=$(mktemp -d /tmp/job-XXXXXX)
trap 'rm -rf "$scratch"' EXIT

# Slurm's ROCR_VISIBLE_DEVICES passes into the container. RAY_ADDRESS=local keeps this job out of
# any other Ray on the node. Jobs may share the cache.
apptainer exec --bind "$PWD,$scratch" \
    --env "HF_HUB_OFFLINE=1,RAY_ADDRESS=local,RAY_TMPDIR=$scratch,VLLM_CACHE_ROOT=$PWD/cache" \
    vllm-rocm.sif \
    vllm-rocm run-batch "$PWD/model" -i in.jsonl -o out.jsonl \
    --tensor-parallel-size 2 --data-parallel-size 4
