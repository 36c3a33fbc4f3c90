"""Trains an agent: python train.py --config configs/ant_ppo.py"""

import sys

from jaxrl_gpu.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
