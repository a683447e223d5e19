"""Submits the Hugging Face example to a local cluster, on two simulated GPUs."""

import json
import shutil
import tempfile
from pathlib import Path

import yaml

from tests.on_ray.conftest import ROOT

STACKS = {"DDP": (), "DeepSpeed ZeRO-2": ("--deepspeed", 2)}
MODES = {"gpu-red": {}, "gpu-realloc": {"budget_w": 1000}}


def train(ray, stack, mode, steps, **settings):
    """Returns the job's state once it has ended."""
    name = f"{stack} {mode}"
    # The cluster has a home folder of its own, in which DeepSpeed would compile for a minute.
    runtime = json.dumps({"env_vars": {"XDG_CACHE_HOME": str(Path.home() / ".cache")}})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(ROOT / "jobs", Path(temporary, "jobs")))
        config = {"name": name, "mode": mode, **MODES[mode], **settings}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        ray.job(
            *("submit", "--working-dir", folder, "--runtime-env-json", runtime, "--"),
            *("python", "train_hugging_face.py", "--config", "config.yaml", "--simulated"),
            *("--workers", 2, "--steps", steps, *STACKS[stack]),
        )
    return ray.named(name)
