"""What an agent knows about its node: the workers, their steps, and the keeper's last word."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from raypower.keeper.client import KeeperError
from raypower.keeper.process import is_alive
from raypower.protocol.grants import Seat
from raypower.protocol.ids import CLUSTER
from raypower.protocol.keeper import Claim, Report, Request
from raypower.protocol.messages import (
    Assignment,
    Batch,
    Heartbeat,
    RankUpdate,
    Receipt,
    Reply,
    Step,
    Worker,
    WorkerGroup,
)
from raypower.protocol.process import Process

_STEPS_KEPT = 1024


@dataclass
class _Tenant:
    """Until it has `orders`, nothing is claimed or released: a new agent must change nothing."""

    worker: Worker
    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))
    # (since when, cap), newest last
    caps_w: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))
    problem: str | None = None
    orders: Assignment | None = None
    ended: bool = False

    @property
    def owner(self) -> str | None:
        return self.orders.owner if self.orders and not self.ended else None

    def claim(self) -> Claim | None:
        if not (self.owner and self.worker.device):
            return None
        settings = self.worker.job.settings
        return Claim(
            seat=Seat(self.owner, self.worker.device),
            worker=self.worker.process,
            min_cap_w=settings.get("min_cap_w"),
            max_cap_w=settings.get("max_cap_w"),
        )

    def held(self, report: Report) -> Seat | None:
        device = report.devices.get(self.worker.device or "")
        if device and device.hold and device.hold.owner.startswith(f"{self.worker.attempt}#"):
            return Seat(device.hold.owner, self.worker.device or "")
        return None

    def release(self, report: Report) -> Seat | None:
        seat = self.held(report)
        return seat if seat and (self.orders or self.ended) and seat.owner != self.owner else None

    def note_cap(self, now_s: float, cap_w: float | None) -> None:
        if cap_w is not None and not (self.caps_w and self.caps_w[-1][1] == cap_w):
            self.caps_w.append((now_s, cap_w))

    def drain(self) -> list[Step]:
        steps = list(self.steps)
        self.steps.clear()
        for step in steps:
            middle_s = step.start_s + step.step_s / 2
            step.cap_w = next((w for at_s, w in reversed(self.caps_w) if at_s <= middle_s), None)
        return steps


class Node:
    """Relays steps up and grants down. `post` never waits for the keeper or the coordinator."""

    def __init__(
        self,
        key: str,
        host: str,
        ask_keeper: Callable[[Request], Report],
        send: Callable[[Heartbeat], Reply],
        boot: str = "",
        is_alive: Callable[[Process], bool] = is_alive,
    ) -> None:
        self._is_alive = is_alive
        self._boot = boot
        self._key, self._host, self._ask_keeper, self._send = key, host, ask_keeper, send
        self._lock = threading.Lock()
        self._tenants: dict[tuple[str, int], _Tenant] = {}
        self._done: deque[tuple[str, int]] = deque(maxlen=1024)
        self.report = Report()
        self.reply = Reply(stay=True)
        # Set when a heartbeat should not wait for its period.
        self.urgent = threading.Event()

    @property
    def is_needed(self) -> bool:
        return bool(self._tenants) or self.reply.stay

    @property
    def is_starting(self) -> bool:
        """Whether a worker is waiting for its verdict."""
        with self._lock:
            return any(t.orders and not t.orders.verdict for t in self._tenants.values())

    def summon(self) -> None:
        self.reply.stay = True
        self.urgent.set()

    def post(self, batch: Batch) -> Receipt:
        key = (batch.worker.attempt, batch.worker.rank)
        with self._lock:
            if key in self._done:
                return Receipt(done=True)
            if key not in self._tenants or (batch.ended and not self._tenants[key].ended):
                self.urgent.set()
            tenant = self._tenants.setdefault(key, _Tenant(batch.worker))
            tenant.steps.extend(batch.steps)
            tenant.problem = tenant.problem or batch.problem
            tenant.ended |= batch.ended
            return Receipt(verdict=tenant.orders.verdict if tenant.orders else None)

    def beat(self, now_s: float, cpu_use: float | None = None) -> None:
        """Pass the last grant to the keeper, and the keeper's report to the coordinator.

        `now_s` is the node's monotonic time. It numbers the heartbeat, across agents' restarts.
        """
        self.urgent.clear()
        if not self.is_needed:
            return
        with self._lock:
            tenants = dict(self._tenants)
            request = self._request(tenants)
        heartbeat = Heartbeat(node=self._key, host=self._host, number=int(now_s * 1e6))
        heartbeat.cpu_use = cpu_use
        heartbeat.boot = self._boot
        heartbeat.is_inventory = request.inventory
        asks = bool(request.read or request.inventory or self.reply.ask_keeper)
        if asks:
            try:
                self.report = heartbeat.report = self._ask_keeper(request)
            except KeeperError as error:
                heartbeat.keeper_error = str(error)
        with self._lock:
            heartbeat.groups = self._groups(tenants, now_s)
            ended = [key for key, tenant in tenants.items() if tenant.ended]
        self.reply = self._send(heartbeat)
        with self._lock:
            for tenant in tenants.values():
                tenant.orders = self.reply.assignments.get(tenant.worker.attempt, tenant.orders)
            for key in ended:
                if not tenants[key].held(self.report):
                    del self._tenants[key], tenants[key]
                    self._done.append(key)
            if self._request(tenants) != request or (self.reply.ask_keeper and not asks):
                self.urgent.set()

    def _request(self, tenants: dict[tuple[str, int], _Tenant]) -> Request:
        own = tenants.values()
        claims = [claim for tenant in own if (claim := tenant.claim())]
        return Request(
            node=self._key,
            grant=self.reply.grant,
            release=[seat for tenant in own if (seat := tenant.release(self.report))],
            claim=claims + [Claim(seat=Seat(CLUSTER, device)) for device in self.reply.adopt],
            borrower=next((t.owner for t in own if t.orders and t.orders.borrow and t.owner), None),
            read=[tenant.worker.device for tenant in own if tenant.worker.device],
            inventory=self.reply.inventory is not None,
            ended_budget_ids=self.reply.ended_budget_ids,
        )

    def _groups(self, tenants: dict[tuple[str, int], _Tenant], now_s: float) -> list[WorkerGroup]:
        groups: dict[str, WorkerGroup] = {}
        for tenant in tenants.values():
            worker = tenant.worker
            # After the keeper has been asked, so that a claim refused for an exit is no problem.
            tenant.ended |= not self._is_alive(worker.process)
            if device := self.report.devices.get(worker.device or ""):
                tenant.note_cap(now_s, device.cap_w)
            group = groups.setdefault(
                worker.attempt,
                WorkerGroup(
                    job=worker.job, attempt=worker.attempt, world_size=worker.world_size, members=[]
                ),
            )
            group.verdict = tenant.orders.verdict if tenant.orders else group.verdict
            group.members.append(
                RankUpdate(worker.rank, worker.device, tenant.drain(), tenant.problem, tenant.ended)
            )
        return list(groups.values())
