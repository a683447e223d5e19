"""Attaching raypower to a trainer."""

import os
import time
import uuid
from typing import Any, TypeVar

from ray.train.torch import TorchTrainer

from raypower.config import Config, ConfigError, given, with_changes
from raypower.control import Gpu
from raypower.control.bounds import Bounds
from raypower.protocol.messages import JobSpec
from raypower.sim.demo_gpu import PART
from raypower.train.driver import announced
from raypower.train.worker import wrap_loop

Trainer = TypeVar("Trainer", bound=TorchTrainer)

# Stands in for the range of a real GPU, which only its node knows.
_ANY_CAP_W = 1e9
# The ways to write "false" that the settings take too.
_OFF = ("", "0", "off", "f", "false", "n", "no")


def attach(
    trainer: Trainer, config: Config | str | os.PathLike[str] | None = None, **settings: Any
) -> Trainer:
    """Make `trainer.fit()` run under raypower, and return the trainer.

    `config` is a `Config` or the path of a YAML file; `settings` override it. Bad settings raise
    `ConfigError` here. Nothing starts until `fit()`, and attaching again replaces the settings.
    With `RAYPOWER_DISABLE=1` in the environment, this does nothing.
    """
    if os.environ.get("RAYPOWER_DISABLE", "").strip().lower() not in _OFF:
        return trainer
    if not isinstance(trainer, TorchTrainer):
        raise TypeError(f"attach() takes a Ray Train TorchTrainer, not a {type(trainer).__name__}")
    config = with_changes(_resolve(config), **settings)
    _check_bounds(config, _most_workers(trainer))
    vars(trainer)["fit"] = _Fit(trainer, config)
    return trainer


class _Fit:
    """Takes the place of one trainer's `fit`. Unlike a closure, it is copied with its trainer."""

    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer = trainer
        self._config = config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        job = JobSpec(
            id=uuid.uuid4().hex[:12],
            name=self._config.name or str(trainer.run_config.name),
            settings=given(self._config),
            started_s=time.time(),
        )
        loop = trainer.train_loop_per_worker
        trainer.train_loop_per_worker = wrap_loop(loop, job)
        try:
            with announced(job, trainer.run_config):
                return type(trainer).fit(trainer, *args, **kwargs)
        finally:
            trainer.train_loop_per_worker = loop


def _resolve(config: object) -> Config:
    if config is None:
        return Config()
    if isinstance(config, Config):
        return config
    if isinstance(config, str | os.PathLike):
        return Config.load(config)
    raise ConfigError(
        f"config must be a Config or the path of a YAML file, not a {type(config).__name__}; "
        "pass single settings as keywords"
    )


def _most_workers(trainer: Any) -> int:
    """An elastic job gives a range. `ScalingConfig.max_workers` came only with Ray 2.55."""
    workers: int | tuple[int, int] = trainer.scaling_config.num_workers
    return workers if isinstance(workers, int) else workers[1]


def _check_bounds(config: Config, workers: int) -> None:
    """Refuse bounds that cannot be met wherever the workers land: even one to a node."""
    min_w, max_w = (PART.min_w, PART.max_w) if config.devices == "simulated" else (0, _ANY_CAP_W)
    gpus = [
        Gpu(id=f"of rank {rank}", node=str(rank), min_w=min_w, max_w=max_w, cap_w=max_w)
        for rank in range(workers)
    ]
    Bounds(config, gpus)
