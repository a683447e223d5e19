"""The coordinator's side of one group of workers, from their start to their exit."""

import math
from dataclasses import dataclass

import numpy as np

from raypower.cluster.messages import Batch, Heartbeat, Step, Verdict, Worker
from raypower.cluster.samples import StepTable, marks_of
from raypower.config import ConfigError
from raypower.control import Controller, Decision, Gpu, Sample
from raypower.control.bounds import Bounds
from raypower.control.lead import RecentSteps, leads_s
from raypower.control.ledger import Budget, Ledger, Seat
from raypower.keeper.messages import DeviceReport, Hold

SILENCE_S = 30.0


@dataclass
class Rank:
    """A worker and its device, as last heard. `hold` outlasts the claim that it describes."""

    worker: Worker
    node: str
    host: str
    device: DeviceReport
    hold: Hold | None = None


class Attempt:
    """Feeds a controller once every rank's device is held, or only observes and says why."""

    def __init__(self, worker: Worker, ledger: Ledger, now_s: float) -> None:
        self.id = worker.attempt
        self.config = worker.job.config
        self.ranks: dict[int, Rank] = {}
        self.recent = RecentSteps()
        self.step: int | None = None
        self.verdict = Verdict(controlled=False) if self.config.mode == "observe" else None
        self.advice: str | None = None
        self.ended = False
        self._world_size = worker.world_size
        self._ledger = ledger
        self._heard_s = now_s
        self._table = StepTable(worker.world_size)
        self._controller: Controller | None = None
        self._budgets: list[tuple[Budget, float]] = []

    def is_live(self, now_s: float) -> bool:
        return not self.ended and now_s - self._heard_s < SILENCE_S

    def hear(self, heartbeat: Heartbeat, batch: Batch, now_s: float) -> list[Decision]:
        """Take one rank's news. Returns the decisions that it led to."""
        self._heard_s = now_s
        self._update_rank(heartbeat, batch.worker)
        if batch.problem and not (self.verdict and self.verdict.problem):
            self._give_up(f"rank {batch.worker.rank}: {batch.problem}")
        if batch.ended:
            self.end()
        if self.verdict is None and not self.ended:
            self._start()
        complete = [self._table.add(batch.worker.rank, step) for step in batch.steps]
        decisions = [self._observe(parts) for parts in complete if parts]
        return [decision for decision in decisions if decision]

    def end(self) -> None:
        if not self.ended:
            self._budgets = self._ledger.shortfalls_w(self.id)
            self.ended = True
            self._let_go()

    def budgets(self) -> list[tuple[Budget, float]]:
        """The budgets and their shortfalls: now, or when the attempt ended."""
        return self._budgets if self.ended else self._ledger.shortfalls_w(self.id)

    def wanted_w(self, ranks: list[int]) -> dict[Seat, float]:
        """The caps wanted for these ranks, in whole watts where the floor allows."""
        if self._controller is None:
            return {}
        caps_w = self._controller.caps_w
        return {
            seat: max(float(math.floor(caps_w[index] + 1e-7)), rank.hold.floor_w)
            for index in ranks
            if (rank := self.ranks[index]).hold and (seat := rank.worker.seat)
        }

    def _update_rank(self, heartbeat: Heartbeat, worker: Worker) -> None:
        new = Rank(worker, heartbeat.node, heartbeat.host, DeviceReport())
        rank = self.ranks.setdefault(worker.rank, new)
        if worker.device in heartbeat.devices:
            rank.device = heartbeat.devices[worker.device]
            if rank.device.hold and rank.device.hold.owner == self.id:
                rank.hold = rank.device.hold

    def _start(self) -> None:
        if self._controller is None and len(self.ranks) == self._world_size:
            gpus = [_gpu(self.ranks[index]) for index in range(self._world_size)]
            if all(gpus):
                self._take_control([gpu for gpu in gpus if gpu])
        if self._controller and not any(short_w for _, short_w in self.budgets()):
            self.verdict = Verdict(controlled=True)

    def _take_control(self, gpus: list[Gpu]) -> None:
        try:
            bounds = Bounds(self.config, gpus)
        except ConfigError as error:
            self._give_up(str(error))
            return
        self._controller = Controller(self.config, gpus)
        ceilings_w = {
            node: {Seat(self.id, gpus[i].id): max(gpus[i].max_w, gpus[i].cap_w) for i in members}
            for node, members in bounds.nodes.items()
        }
        budgets = [Budget(bounds.budget_w, tuple(Seat(self.id, gpu.id) for gpu in gpus))]
        budgets += [Budget(w, tuple(ceilings_w[n]), n) for n, w in bounds.node_budgets_w.items()]
        self._ledger.open(self.id, ceilings_w, budgets)
        if self.config.mode == "gpu-realloc" and np.allclose(
            self._controller.caps_w, bounds.ceiling_w
        ):
            self.advice = (
                "every GPU is already at its ceiling, so gpu-realloc can only lower the leaders, "
                f"as gpu-red does. To gain speed, set budget_w below {bounds.ceiling_w.sum():g}, "
                "or max_cap_w above the caps found if the GPUs allow it"
            )

    def _give_up(self, problem: str) -> None:
        self.verdict = Verdict(controlled=False, problem=problem)
        self._let_go()

    def _let_go(self) -> None:
        self._controller = None
        self._ledger.close(self.id)

    def _observe(self, parts: list[Step]) -> Decision | None:
        self.step = parts[0].number
        step_s = float(np.median([part.step_s for part in parts]))
        marks_s = marks_of(parts)
        if (lead_s := leads_s(marks_s, self.config.aggregate)) is not None:
            self.recent.add(step_s, lead_s)
        if self._controller is None:
            return None
        sensors = [self.ranks[index].device.telemetry for index in range(self._world_size)]
        return self._controller.observe(
            Sample(
                step=self.step,
                step_s=step_s,
                marks_s=marks_s,
                cap_w=np.array([part.cap_w for part in parts], dtype=float),
                power_w=np.array([sensor.power_w for sensor in sensors], dtype=float),
                clock_mhz=np.array([sensor.clock_mhz for sensor in sensors], dtype=float),
                temp_c=np.array([sensor.temp_c for sensor in sensors], dtype=float),
            )
        )


def _gpu(rank: Rank) -> Gpu | None:
    if rank.hold is None or rank.worker.device is None:
        return None
    return Gpu(
        id=rank.worker.device,
        node=rank.node,
        min_w=rank.hold.floor_w,
        max_w=rank.hold.ceiling_w,
        cap_w=rank.hold.found_w,
    )
