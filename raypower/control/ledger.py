"""The ledger orders cap writes across nodes, so that budgets hold after every single write."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

HEARTBEAT_S = 2.0

_ROUNDING_W = 1e-6


class Seat(NamedTuple):
    """A device, as used by one owner. A grant for one owner is nothing to the next."""

    owner: str
    device: str


class GrantId(NamedTuple):
    """Orders grants. A later coordinator has a higher epoch."""

    epoch: int
    number: int


@dataclass(frozen=True)
class Grant:
    """The caps that one node is to write. A device that it does not name stays where it is."""

    id: GrantId
    caps_w: tuple[tuple[Seat, float], ...] = ()


@dataclass(frozen=True)
class Budget:
    """A limit on the sum of some caps: one node's, or with no `node`, a whole job's."""

    limit_w: float
    seats: tuple[Seat, ...]
    node: str | None = None


@dataclass
class _Account:
    budget: Budget
    counted_w: float = 0.0


@dataclass
class _Line:
    ceiling_w: float
    accounts: list[_Account] = field(default_factory=list)
    counted_w: float = 0.0


@dataclass
class _Node:
    latest: Grant
    heartbeat: int = -1
    fenced: bool = False
    reported_w: Mapping[Seat, float] = field(default_factory=dict)
    unacknowledged: list[Grant] = field(default_factory=list)
    lines: dict[Seat, _Line] = field(default_factory=dict)


class Ledger:
    """Counts each device at the most that it could be capped at, and grants only what fits.

    Once a budget's shortfall is zero it holds, whatever messages are lost, late or repeated:

    - a device counts at the highest of its node's report and every unacknowledged grant;
    - only a newer heartbeat lowers a count, never time;
    - a node's first grant changes nothing. Until the node acknowledges it, an earlier
      coordinator's grant may still land, so its devices count at their ceilings.
    """

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._nodes: dict[str, _Node] = {}
        self._accounts: dict[str, list[_Account]] = {}

    def open(
        self, owner: str, ceilings_w: Mapping[str, Mapping[Seat, float]], budgets: Sequence[Budget]
    ) -> None:
        """Start to count an owner's devices. `ceilings_w` has, by node, the most each can be."""
        lines: dict[Seat, _Line] = {}
        for name, seats in ceilings_w.items():
            for seat, ceiling_w in seats.items():
                lines[seat] = self._node(name).lines[seat] = _Line(ceiling_w)
        self._accounts[owner] = [_Account(budget) for budget in budgets]
        for account in self._accounts[owner]:
            for seat in account.budget.seats:
                lines[seat].accounts.append(account)
        for name in ceilings_w:
            _recount(self._nodes[name])

    def close(self, owner: str) -> None:
        """End an owner's budgets. It gets no further grant."""
        if self._accounts.pop(owner, None) is not None:
            for node in self._nodes.values():
                node.lines = {s: line for s, line in node.lines.items() if s.owner != owner}

    def hear(
        self, name: str, heartbeat: int, acknowledged: GrantId | None, high_w: Mapping[Seat, float]
    ) -> bool:
        """Take a node's heartbeat. Returns False, and changes nothing, if a newer one came first.

        `high_w` is, for each device, the highest of read-back, target and write in flight.
        """
        node = self._node(name)
        if heartbeat <= node.heartbeat:
            return False
        node.heartbeat, node.reported_w, node.fenced = heartbeat, high_w, False
        if acknowledged is not None and acknowledged.epoch == self._epoch:
            node.fenced = True
            node.unacknowledged = [g for g in node.unacknowledged if g.id > acknowledged]
        _recount(node)
        return True

    def grant(self, name: str, wanted_w: Mapping[Seat, float]) -> Grant:
        """The node's next grant: every cut, and as much of each raise as all budgets allow."""
        node = self._node(name)
        if not node.fenced:
            return node.latest
        caps_w = []
        for seat, line in node.lines.items():
            if seat not in wanted_w or seat not in node.reported_w:
                continue
            cap_w = min(wanted_w[seat], line.counted_w + _room_w(line.accounts))
            _count(line, max(line.counted_w, cap_w))
            caps_w.append((seat, cap_w))
        if tuple(caps_w) != node.latest.caps_w:
            node.latest = Grant(GrantId(self._epoch, node.latest.id.number + 1), tuple(caps_w))
            node.unacknowledged.append(node.latest)
        return node.latest

    def latest(self, name: str) -> Grant:
        """The grant that the node was last given."""
        return self._node(name).latest

    def shortfalls_w(self, owner: str) -> list[tuple[Budget, float]]:
        """An owner's budgets, each with the watts by which its caps may still exceed it."""
        excess_w = [
            (a.budget, a.counted_w - a.budget.limit_w) for a in self._accounts.get(owner, [])
        ]
        return [(budget, over_w if over_w > _ROUNDING_W else 0.0) for budget, over_w in excess_w]

    def _node(self, name: str) -> _Node:
        if name not in self._nodes:
            self._nodes[name] = _Node(Grant(GrantId(self._epoch, 0)))
        return self._nodes[name]


def _recount(node: _Node) -> None:
    counts_w = {
        seat: node.reported_w.get(seat, line.ceiling_w) if node.fenced else line.ceiling_w
        for seat, line in node.lines.items()
    }
    for grant in node.unacknowledged:
        for seat, cap_w in grant.caps_w:
            if seat in counts_w:
                counts_w[seat] = max(counts_w[seat], cap_w)
    for seat, line in node.lines.items():
        _count(line, counts_w[seat])


def _count(line: _Line, counted_w: float) -> None:
    for account in line.accounts:
        account.counted_w += counted_w - line.counted_w
    line.counted_w = counted_w


def _room_w(accounts: Iterable[_Account]) -> float:
    """The whole watts that the fullest of these budgets has left."""
    rooms_w = [math.floor(a.budget.limit_w - a.counted_w + _ROUNDING_W) for a in accounts]
    return max(0, min(rooms_w, default=math.inf))
