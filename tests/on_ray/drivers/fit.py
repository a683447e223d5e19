"""`fit.py SCENARIO`: one `fit()` with two workers. Prints how it ended, and the job's state."""

import json
import sys
import tempfile
import time
from pathlib import Path

import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig

import raypower
from raypower.demo.training import build_trainer
from raypower.train.worker import simulated_gpu

QUICK = {"policy": "lit-silicon", "warmup_steps": 0, "sample_every": 1, "window": 2}
SIMULATED = {"mode": "gpu-red", "devices": "simulated", "require_control": True, **QUICK}


def steps(count, seconds):
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(count):
        loss = model(torch.ones(2, 4)).sum()
        time.sleep(seconds())
        loss.backward()
        optimizer.step()
        yield


def slow_rank_1():
    slow = ray.train.get_context().get_world_rank() == 1
    for _ in steps(40, lambda: 0.21 if slow else 0.2):
        pass


def fail_once_capped():
    gpu = simulated_gpu()
    for _ in steps(2000, lambda: gpu.compute(0.05)):
        if gpu.cap_w() < 700:
            raise ArithmeticError("failed while capped")


def trainer(loop, max_failures=0):
    return ray.train.torch.TorchTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(failure_config=FailureConfig(max_failures=max_failures)),
    )


def plain_loss():
    """The loss goes through a file, as Ray 2.51 drops what a loop returns."""
    plain = build_trainer(workers=2, steps=80)
    loop = plain.train_loop_per_worker
    with tempfile.TemporaryDirectory() as folder:

        def keeping_loss(settings):
            rank = ray.train.get_context().get_world_rank()
            Path(folder, str(rank)).write_text(json.dumps(loop(settings)))

        plain.train_loop_per_worker = keeping_loss
        plain.fit()
        return json.loads(Path(folder, "0").read_text())


def fit(loop, max_failures=0, **settings):
    raypower.attach(trainer(loop, max_failures), **settings).fit()


SCENARIOS = {
    "plain": plain_loss,
    "observe": lambda: fit(slow_rank_1),
    "fail": lambda: fit(fail_once_capped, max_failures=1, **SIMULATED),
    "required": lambda: fit(slow_rank_1, mode="gpu-red", require_control=True),
}

try:
    ending = {"value": SCENARIOS[sys.argv[1]]()}
except Exception as error:
    ending = {"error": str(error)}
print("RESULT", json.dumps({**ending, "jobs": raypower.state()["jobs"]}))
