"""What an agent knows about its node: the workers, their steps, and the keeper's last word."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from raypower.cluster.messages import Batch, Heartbeat, Receipt, Reply, Step, Verdict, Worker
from raypower.control.ledger import Grant
from raypower.keeper.client import KeeperError
from raypower.keeper.messages import Claim, Report, Request

_STEPS_KEPT = 1024


@dataclass
class _Tenant:
    worker: Worker
    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))
    # (since when, cap), newest last
    caps_w: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))
    problem: str | None = None
    verdict: Verdict | None = None
    ended: bool = False

    @property
    def wants_control(self) -> bool:
        refused = self.problem or (self.verdict and not self.verdict.controlled)
        return self.worker.job.config.mode != "observe" and not (self.ended or refused)

    def claim(self) -> Claim:
        config = self.worker.job.config
        return Claim(
            seat=self.worker.seat,
            worker=self.worker.process,
            min_cap_w=config.min_cap_w,
            max_cap_w=config.max_cap_w,
        )

    def note_cap(self, now_s: float, cap_w: float | None) -> None:
        if cap_w is not None and not (self.caps_w and self.caps_w[-1][1] == cap_w):
            self.caps_w.append((now_s, cap_w))

    def drain(self) -> list[Step]:
        steps = [step._replace(cap_w=self._cap_at_w(step.start_s)) for step in self.steps]
        self.steps.clear()
        return steps

    def _cap_at_w(self, when_s: float) -> float | None:
        return next((cap_w for since_s, cap_w in reversed(self.caps_w) if since_s <= when_s), None)


class Node:
    """Relays steps up and grants down. `post` never waits for the keeper or the coordinator."""

    def __init__(
        self,
        node_id: str,
        host: str,
        ask_keeper: Callable[[Request], Report],
        send: Callable[[Heartbeat], Reply],
    ) -> None:
        self._id, self._host, self._ask_keeper, self._send = node_id, host, ask_keeper, send
        self._lock = threading.Lock()
        self._tenants: dict[tuple[str, int], _Tenant] = {}
        self._done: deque[tuple[str, int]] = deque(maxlen=1024)
        self._grant: Grant | None = None
        # Set when a heartbeat should not wait for its period.
        self.urgent = threading.Event()

    @property
    def has_workers(self) -> bool:
        return bool(self._tenants)

    @property
    def is_starting(self) -> bool:
        """Whether a worker is waiting for its verdict."""
        with self._lock:
            return any(t.wants_control and not t.verdict for t in self._tenants.values())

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
            return Receipt(verdict=tenant.verdict)

    def beat(self, now_s: float) -> None:
        """Pass the last grant to the keeper, and the keeper's report to the coordinator.

        `now_s` is the node's monotonic time. It numbers the heartbeat, across agents' restarts.
        """
        self.urgent.clear()
        with self._lock:
            tenants = dict(self._tenants)
            for tenant in tenants.values():
                tenant.ended |= not tenant.worker.process.is_alive()
            ended = {key for key, tenant in tenants.items() if tenant.ended}
        if not tenants:
            return
        report = self._consult_keeper(list(tenants.values()), now_s)
        with self._lock:
            batches = [
                Batch(worker=t.worker, steps=t.drain(), problem=t.problem, ended=key in ended)
                for key, t in tenants.items()
            ]
        reply = self._send(
            Heartbeat(
                node=self._id,
                host=self._host,
                number=int(now_s * 1e6),
                acknowledged=report.acknowledged,
                devices=report.devices,
                batches=batches,
            )
        )
        with self._lock:
            if reply.grant != self._grant:
                self._grant = reply.grant
                self.urgent.set()
            for key, tenant in tenants.items():
                tenant.verdict = reply.verdicts.get(tenant.worker.attempt, tenant.verdict)
                if key in ended and _is_let_go(tenant, report):
                    del self._tenants[key]
                    self._done.append(key)

    def _consult_keeper(self, tenants: list[_Tenant], now_s: float) -> Report:
        seats = {seat: tenant for tenant in tenants if (seat := tenant.worker.seat)}
        if not seats:
            return Report()
        request = Request(
            release=[seat for seat, tenant in seats.items() if not tenant.wants_control],
            claim=[
                tenant.claim() for tenant in tenants if tenant.worker.seat and tenant.wants_control
            ],
            grant=self._grant,
            read=[seat.device for seat in seats],
        )
        try:
            report = self._ask_keeper(request)
        except KeeperError as error:
            # Once under control, a job rides out a keeper's absence with its caps as they are.
            starting = [c.seat for c in request.claim if not seats[c.seat].verdict]
            report = Report(refused=[(seat, str(error)) for seat in starting])
        with self._lock:
            for seat, cause in report.refused:
                if seats[seat].worker.process.is_alive():
                    seats[seat].problem = cause
            for seat, tenant in seats.items():
                if device := report.devices.get(seat.device):
                    tenant.note_cap(now_s, device.cap_w)
        return report


def _is_let_go(tenant: _Tenant, report: Report) -> bool:
    """Whether no keeper will be needed again for this worker's device."""
    if tenant.worker.device is None:
        return True
    device = report.devices.get(tenant.worker.device)
    if device is None:
        # The keeper is silent. If it never read this device, it never wrote it.
        return not tenant.caps_w
    return device.hold is None or device.hold.owner != tenant.worker.attempt
