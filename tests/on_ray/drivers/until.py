"""`until.py NAME FILE MODE BUDGET [RESOURCE]`: two workers on two nodes, until the file exists."""

import sys
import time
from pathlib import Path

import ray.train.torch
import torch

import raypower
from raypower.train.worker import simulated_gpu

NAME, STOP, MODE, BUDGET_W, *RESOURCES = sys.argv[1:]


def loop():
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 4))
    optimizer, stops = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(1)
    while not stops:
        loss = model(torch.ones(2, 4)).sum()
        time.sleep(simulated_gpu().compute(0.15))
        loss.backward()
        optimizer.step()
        torch.distributed.all_reduce(stops := torch.tensor(float(Path(STOP).exists())))


scaling = ray.train.ScalingConfig(
    num_workers=2,
    resources_per_worker=dict.fromkeys(["CPU", *RESOURCES], 1),
    placement_strategy="STRICT_SPREAD",
)
trainer = ray.train.torch.TorchTrainer(loop, scaling_config=scaling)
settings = {"name": NAME, "mode": MODE, "budget_w": int(BUDGET_W) or None, "warmup_steps": 5}
raypower.attach(trainer, devices="simulated", require_control=True, team="speech", **settings).fit()
