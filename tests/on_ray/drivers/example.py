"""`example.py JOB`: the loop of a job in jobs/, with rank 1's layers 5% slower than rank 0's."""

import importlib
import json
import sys
import time
from pathlib import Path

import ray.train
import torch

import raypower

JOBS, JOB = str(Path(__file__).parents[3] / "jobs"), sys.argv[1]
LAYER = {"train_llama": "Block", "train_hugging_face": "LlamaMLP", "train_lightning": "GELU"}[JOB]
# On a shared machine a rank's arrival jitters by some milliseconds, and 5% of a step must be more.
# The Lightning job has only one such layer.
LAYER_S = 0.4 if JOB == "train_lightning" else 0.2


def loop(settings):
    sys.path.insert(0, JOBS)
    span_s = LAYER_S * (1 + 0.05 * ray.train.get_context().get_world_rank())

    def add_hook(_parent, _name, module):
        if type(module).__name__ == LAYER:
            module.register_forward_pre_hook(lambda *_: time.sleep(span_s))

    torch.nn.modules.module.register_module_module_registration_hook(add_hook)
    return importlib.import_module(JOB).train_loop(settings)


sys.path.insert(0, JOBS)
job = importlib.import_module("common").Job(None, workers=2, steps=36, gpu=None, simulated=False)
loss = raypower.attach(job.trainer(loop, size="tiny", deepspeed=None)).fit().return_value
print("RESULT", json.dumps({"loss": loss, "job": raypower.state()["jobs"][-1]}))
