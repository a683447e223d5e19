"""The options that the example jobs share, and how they are run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import ray
from ray.train.torch import TorchTrainer

import raypower


def job_options(command: Callable[..., None]) -> click.Command:
    for option in (
        click.option("--steps", type=click.IntRange(min=1), default=500),
        click.option("--workers", type=click.IntRange(min=2), default=4),
        click.option("--config", type=Path, required=True, help="raypower's settings, as YAML."),
    ):
        command = option(command)
    return click.command(context_settings={"show_default": True})(command)


def has_gpus() -> bool:
    ray.init(ignore_reinit_error=True)
    return "GPU" in ray.cluster_resources()


def trainer_for(loop: Callable[..., Any], workers: int, **settings: Any) -> TorchTrainer:
    """On the cluster's GPUs, or else its CPUs."""
    scaling = ray.train.ScalingConfig(num_workers=workers, use_gpu=has_gpus())
    return TorchTrainer(loop, train_loop_config=settings, scaling_config=scaling)


def fit(trainer: TorchTrainer, config: Path, **settings: Any) -> None:
    try:
        # This line is all that raypower needs.
        raypower.attach(trainer, config, **settings)
    except raypower.ConfigError as error:
        raise click.ClickException(str(error)) from None
    loss = trainer.fit().return_value
    label = " (simulated GPUs)" if settings.get("devices") == "simulated" else ""
    click.echo(f"last loss{label}: {loss!r}")
