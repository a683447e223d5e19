"""Fits the second node with a badly cooled GPU. It must run before the cluster's first job."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypower.devices.simulated import SimulatedGpu
from raypower.keeper.folder import simulated_folder
from raypower.sim.demo_gpu import DemoGpu

# The demo's worst chip, in air that is 20 °C hotter. It is about 12% slower than the best.
HOT = DemoGpu(inlet_c=55.0, appetite=1.1)


@ray.remote(num_cpus=0)
def install(node_id):
    SimulatedGpu(simulated_folder(node_id), f"sim-{node_id[:6]}-0").install(HOT)


ray.init()
second = sorted(node["NodeID"] for node in ray.nodes())[1]
on_second = NodeAffinitySchedulingStrategy(second, soft=False)
ray.get(install.options(scheduling_strategy=on_second).remote(second))
