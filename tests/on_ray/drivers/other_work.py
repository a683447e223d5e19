"""`other_work.py FILE`: a plain Ray task keeps a simulated GPU busy, until the file exists."""

import sys
import time
from pathlib import Path

import ray

from raypower import actors
from raypower.devices import simulated
from raypower.keeper.folder import simulated_folder


@ray.remote(num_cpus=1)
def work(stop):
    node = ray.get_runtime_context().get_node_id()
    with simulated.occupy(simulated_folder(node), node, actors.node_index(node)) as gpu:
        while not Path(stop).exists():
            time.sleep(gpu.compute(0.2))


ray.get(work.remote(sys.argv[1]))
