"""The demo's training job, for any Ray cluster.

ray job submit --working-dir . -- python jobs/train_ddp.py --config configs/gpu-red.yaml --simulated
"""

from pathlib import Path

import click
import ray

import raypower
from raypower.demo.training import build_trainer


@click.command()
@click.option("--config", type=Path, required=True, help="raypower's settings, as a YAML file.")
@click.option("--simulated", is_flag=True, help="Train on CPUs, at the pace of simulated GPUs.")
@click.option("--workers", type=click.IntRange(min=2), default=4, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=500, show_default=True)
def main(config: Path, simulated: bool, workers: int, steps: int) -> None:
    """Train a small model with DDP under raypower: on the cluster's GPUs, or else its CPUs."""
    ray.init()
    use_gpu = not simulated and "GPU" in ray.cluster_resources()
    trainer = build_trainer(workers=workers, steps=steps, use_gpu=use_gpu)
    try:
        raypower.attach(trainer, config, **({"devices": "simulated"} if simulated else {}))
    except raypower.ConfigError as error:
        raise click.ClickException(str(error)) from None
    result = trainer.fit()
    click.echo(f"last loss{' (simulated GPUs)' if simulated else ''}: {result.return_value!r}")


if __name__ == "__main__":
    main()
