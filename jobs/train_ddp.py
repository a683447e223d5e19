"""The demo's training job, for any Ray cluster.

ray job submit --working-dir . -- python jobs/train_ddp.py --config configs/gpu-red.yaml --simulated
"""

from pathlib import Path

import click
from common import fit, has_gpus, job_options

from raypower.demo.training import build_trainer


@job_options
@click.option("--simulated", is_flag=True, help="Train on CPUs, at the pace of simulated GPUs.")
def main(config: Path, workers: int, steps: int, simulated: bool) -> None:
    """Train a small model with DDP under raypower: on the cluster's GPUs, or else its CPUs."""
    trainer = build_trainer(workers=workers, steps=steps, use_gpu=not simulated and has_gpus())
    fit(trainer, config, **({"devices": "simulated"} if simulated else {}))


if __name__ == "__main__":
    main()
