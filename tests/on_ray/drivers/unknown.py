"""A loop with no module and no backward pass, whose ranks average their weights now and then."""

import json
import time

import ray.train.torch
import torch

import raypower


def loop():
    weights = torch.zeros(8, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for step in range(120):
        time.sleep(0.02 if ray.train.get_context().get_world_rank() else 0.01)
        weights.grad = weights.detach() - torch.randn(8)
        optimizer.step()
        if step % 10 == 0:
            torch.distributed.all_reduce(weights.data.div_(2))


trainer = ray.train.torch.TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=2))
settings = {"mode": "gpu-red", "max_slowdown": 0.05, "warmup_steps": 30, "devices": "simulated"}
raypower.attach(trainer, **settings).fit()
print("RESULT", json.dumps(raypower.state()))
