"""The real coordinator actor, under heartbeats that one driver replays for up to 1,024 nodes."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil

from benchmarks.common import table
from raypower.demo.local_cluster import local_cluster
from raypower.protocol.grants import HEARTBEAT_S
from raypower.protocol.keeper import DeviceReport, Hold, Report
from raypower.protocol.messages import (
    PROTOCOL,
    Announcement,
    Heartbeat,
    JobSpec,
    RankUpdate,
    Reply,
    Step,
    WorkerGroup,
    pack,
    unpack,
)
from raypower.protocol.telemetry import Telemetry

SIZES, GPUS_EACH, RACK_NODES = (100, 256, 1024), 8, 16
WARM_S, MEASURED_S, STEP_S = 14, 20, 1.0
SHAPE = np.linspace(0.002, 0.95, 14)


class ReplayedNode:
    """Answers grants as an agent and its keeper would, and makes up its GPUs' steps."""

    def __init__(self, index: int, nodes: int, job: JobSpec) -> None:
        self.key, self._index, self._nodes, self._job = f"node-{index}", index, nodes, job
        self._random = np.random.default_rng(index)
        self._work = self._random.normal(1, 0.015, GPUS_EACH)
        self._caps_w = {f"GPU-{index}-{slot}": 700.0 for slot in range(GPUS_EACH)}
        self.reply, self._step = Reply(), 0

    def heartbeat(self, now_s: float) -> bytes:
        grant, orders = self.reply.grant, self.reply.assignments.get("attempt")
        self._caps_w |= {seat.device: cap_w for seat, cap_w in (grant.caps_w if grant else ())}
        numbers, self._step = range(self._step, int(now_s / STEP_S)), int(now_s / STEP_S)
        devices, members = {}, []
        for slot, (name, cap_w) in enumerate(self._caps_w.items()):
            hold = orders and Hold(
                owner=orders.owner, found_w=700, floor_w=200, ceiling_w=700, high_w=cap_w
            )
            sensors = Telemetry(
                power_w=cap_w - 9, clock_mhz=1700.0, temp_c=60.0, throttle=("power",)
            )
            devices[name] = DeviceReport(
                cap_w=cap_w, range_w=(200, 700), telemetry=sensors, hold=hold
            )
            pace = (
                self._work[slot]
                * (700 / cap_w) ** 0.4
                * self._random.normal(1, 0.003, len(numbers))
            )
            steps = [
                Step(n, 0.0, STEP_S, (SHAPE * own).tolist(), (0.3, 0.6, 0.05), cap_w)
                for n, own in zip(numbers, pace, strict=True)
            ]
            members.append(RankUpdate(self._index * GPUS_EACH + slot, name, steps))
        group = WorkerGroup(
            job=self._job, attempt="attempt", world_size=self._nodes * GPUS_EACH, members=members
        )
        report = Report(
            acknowledged=grant and grant.id, budget_id=grant and grant.budget_id, devices=devices
        )
        return pack(
            Heartbeat(node=self.key, host="", number=time.time_ns(), groups=[group], report=report)
        )


def start(nodes: int):
    """The real actor, told that the replayed nodes exist, in racks."""
    import ray

    from raypower.coordinator.actor import Coordinator

    class Replayed(Coordinator):
        def _take_census(self) -> None:
            super()._take_census()
            census = {f"node-{n}": ({"rack": str(n // RACK_NODES)}, True) for n in range(nodes)}
            with self._lock:
                self._arbiter.take_census(census)

        def _start_agents(self, keys: list[str], now_s: float) -> None:
            """Their agents are the driver's to play."""

        def pid(self) -> int:
            return psutil.Process().pid

    return ray.remote(Replayed).options(enable_task_events=False).remote()


def replay(nodes: int) -> list[str]:
    import ray

    coordinator, gpus = start(nodes), nodes * GPUS_EACH
    process = psutil.Process(ray.get(coordinator.pid.remote()))
    racks = {
        str(rack): {"budget_w": RACK_NODES * GPUS_EACH * 600}
        for rack in range(nodes // RACK_NODES + 1)
    }
    up = {
        "protocol": PROTOCOL,
        "verb": "up",
        "arguments": {"settings": {"budget_w": gpus * 560, "groups": racks}},
    }
    ray.get(coordinator.command.remote(request=up))
    job = JobSpec(
        id=f"j{nodes}", name="j", settings={"mode": "gpu-realloc", "warmup_steps": 0}, started_s=0
    )
    ray.get(coordinator.announce.remote(pack(Announcement(job=job))))
    fleet = [ReplayedNode(index, nodes, job) for index in range(nodes)]
    waits_s, queries_s, began_s, used_s = [], [], time.monotonic(), None

    def answered(future, node, sent_s):
        node.reply = unpack(future.result(), Reply)
        waits_s.append(time.monotonic() - sent_s)

    for beat in range(int((WARM_S + MEASURED_S) / HEARTBEAT_S * nodes)):
        node, due_s = fleet[beat % nodes], beat * HEARTBEAT_S / nodes
        time.sleep(max(0.0, began_s + due_s - time.monotonic()))
        if used_s is None and due_s >= WARM_S:
            used_s, from_s, waits_s[:] = sum(process.cpu_times()[:2]), time.monotonic(), []
        call, sent_s = coordinator.heartbeat.remote(node.heartbeat(due_s)), time.monotonic()
        call.future().add_done_callback(
            lambda f, node=node, sent_s=sent_s: answered(f, node, sent_s)
        )
    share = (sum(process.cpu_times()[:2]) - used_s) / (time.monotonic() - from_s)
    time.sleep(HEARTBEAT_S)
    for _ in range(5):
        sent_s, state = time.monotonic(), ray.get(coordinator.state.remote())
        queries_s.append(time.monotonic() - sent_s)
    assert (state["jobs"][0]["phase"], state["budgets"][0]["status"]) == ("balancing", "in-force")
    assert len(state["jobs"][0]["decisions"]) > 1
    size_mb = process.memory_info().rss / 1e6
    ray.kill(coordinator)
    waits = f"{np.median(waits_s) * 1e3:.1f} / {max(waits_s) * 1e3:.0f} ms"
    return [
        f"{nodes:,}",
        waits,
        f"{share:.0%}",
        f"{size_mb:.0f} MB",
        f"{np.median(queries_s) * 1e3:.0f} ms",
    ]


def main() -> None:
    rows = []
    for nodes in SIZES:
        with local_cluster(nodes=[{}], cpus_per_node=1) as cluster:
            command = [sys.executable, "-m", "benchmarks.coordinator", str(nodes)]
            printed = subprocess.check_output(command, env=cluster.env, text=True)
        rows.append(json.loads(printed.partition("ROW ")[2].splitlines()[0]))
    table(
        f"One job, {GPUS_EACH} GPUs a node, {STEP_S:g} s steps, under a tree of racks; replayed",
        ("Nodes", "Heartbeat's answer, median / worst", "Share of a core", "Memory", "`state()`"),
        rows,
    )


if __name__ == "__main__":
    print("ROW", json.dumps(replay(int(sys.argv[1]))))
