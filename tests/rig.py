"""Real nodes, keepers and an arbiter, wired together with no Ray, on a virtual clock."""

import json
import os

from raypower import Config
from raypower.cluster import view
from raypower.cluster.arbiter import Arbiter
from raypower.cluster.messages import Batch, JobSpec, Step, Worker
from raypower.cluster.node import Node
from raypower.keeper.process import Process
from tests.fakes import FakeHost

EVERY_STEP = {"policy": "lit-silicon", "warmup_steps": 0, "sample_every": 1, "window": 1}
APPETITES = (1.0, 1.0, 1.05, 1.1)


class Rig:
    """One job on two nodes of two GPUs. The second node's GPUs are slow."""

    def __init__(self, folder, **settings):
        self.now_s, self.step, self.totals_w = 1.0, 0, []
        self.arbiter = Arbiter(epoch=1)
        self.spec = JobSpec(id="j", name="j", config=Config(**EVERY_STEP, **settings), started_s=0)
        self.hosts = [
            FakeHost(folder / f"{n}.json", (f"g{2 * n}", f"g{2 * n + 1}"), self._note_total)
            for n in range(2)
        ]
        self.nodes = [
            Node(f"n{n}", "host", lambda ask, host=host: host.keeper.handle(ask), self._send)
            for n, host in enumerate(self.hosts)
        ]
        self.attempt = "j/1"

    def _send(self, heartbeat):
        return self.arbiter.heartbeat(heartbeat, self.now_s)

    def _note_total(self):
        self.totals_w.append(sum(self.caps_w()))

    def caps_w(self):
        return [cap_w for host in self.hosts for cap_w in host.caps_w()]

    def post(self, rank, **news):
        worker = Worker(
            job=self.spec,
            attempt=self.attempt,
            rank=rank,
            world_size=4,
            process=Process.of(os.getpid()),
            device=f"g{rank}",
        )
        return self.nodes[rank // 2].post(Batch(worker=worker, **news))

    def beat(self, times=1, nodes=(0, 1)):
        for _ in range(times):
            self.now_s += 1
            for index in nodes:
                self.nodes[index].beat(self.now_s)

    def start(self):
        for rank in range(4):
            self.post(rank)
        self.beat(6)
        return self.post(0).verdict

    def train(self, steps, nodes=(0, 1)):
        for _ in range(steps):
            self.step += 1
            times_s = [a * (650 / w) ** 0.5 for a, w in zip(APPETITES, self.caps_w(), strict=True)]
            for rank, time_s in enumerate(times_s):
                self.post(rank, steps=[Step(self.step, self.now_s, max(times_s), (0.0, time_s))])
            self.beat(2, nodes)

    def end(self):
        for rank in range(4):
            self.post(rank, ended=True)
        self.beat(2)

    def job(self):
        state = view.describe(self.arbiter.jobs(), self.now_s)
        assert json.loads(json.dumps(state, allow_nan=False)) == state
        return state["jobs"][-1]
