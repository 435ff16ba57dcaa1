#!/bin/bash
#SBATCH --nodes=1 --gres=gpu:h100:2 --cpus-per-task=8 --mem=32G

torchrun --nproc_per_node 2 examples/train.py --config examples/train.yaml
