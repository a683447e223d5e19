"""Starts a cluster on the NVML stand-in's GPUs, and trains until GPU 0, the faster, is cut."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from raypower.demo.local_cluster import local_cluster


def name_the_gpus():
    """A CPU build of torch knows no GPU. This is the one call that raypower makes of it."""
    import torch

    def properties(device):
        return SimpleNamespace(uuid=os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index])

    torch.cuda.get_device_properties = properties


def loop():
    import ray
    import torch

    gpu, folder = int(ray.get_gpu_ids()[0]), Path(os.environ["STAND_IN"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer, is_cut = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(1)
    while not is_cut:
        caps_w = [int((folder / f"{n}/cap").read_text()) / 1e3 for n in range(2)]
        loss = model(torch.ones(2, 4)).sum()
        time.sleep(0.1 * (1 + 0.1 * gpu) * (650 / caps_w[gpu]) ** 0.5)
        loss.backward()
        optimizer.step()
        torch.distributed.all_reduce(is_cut := torch.tensor(float(caps_w[0] < 620)))
    caps_w = [int((folder / f"{n}/cap").read_text()) / 1e3 for n in range(2)]
    return {"uid": os.getuid(), "may_write": os.access(folder / "0", os.W_OK), "caps_w": caps_w}


def drive():
    import ray
    from ray.train.torch import TorchConfig, TorchTrainer

    import raypower

    ray.init(runtime_env={"worker_process_setup_hook": name_the_gpus})
    scaling = ray.train.ScalingConfig(num_workers=2, use_gpu=True)
    trainer = TorchTrainer(loop, scaling_config=scaling, torch_config=TorchConfig(backend="gloo"))
    result = raypower.attach(trainer, mode="gpu-red", warmup_steps=5, require_control=True).fit()
    ids = sorted(gpu["id"] for gpu in raypower.state()["jobs"][-1]["gpus"])
    print("RESULT", json.dumps(result.return_value | {"ids": ids}))


if sys.argv[1:]:
    drive()
else:
    with local_cluster(nodes=[{"num_gpus": 2}], cpus_per_node=2) as cluster:
        subprocess.run([sys.executable, __file__, "drive"], env=cluster.env, check=True)
