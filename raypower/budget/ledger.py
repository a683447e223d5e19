"""The ledger orders cap writes across nodes, so that budgets hold after every single write."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from raypower.protocol.grants import Grant, GrantId, Seat

_ROUNDING_W = 1e-6


class Standing(NamedTuple):
    """A device, as its node reports it.

    `high_w` is the highest of read-back, target and write in flight. `rest_w` is what the keeper
    would restore by itself, and `most_w` the highest cap that the device takes.
    """

    high_w: float
    most_w: float
    rest_w: float = -math.inf


class Budget(NamedTuple):
    """A limit on the sum of some devices' caps. A `lasting` one must survive its jobs' ends."""

    limit_w: float
    devices: Collection[str]
    lasting: bool = False


@dataclass(eq=False)
class _Account:
    budget: Budget
    counted_w: float = 0.0


@dataclass
class _Line:
    """One device. Ray nodes that share a host can each report it, and the highest counts."""

    by_node: dict[str, tuple[float, float]] = field(default_factory=dict)
    accounts: list[_Account] = field(default_factory=list)
    # For a job's budget, and for a lasting one.
    counted_w: tuple[float, float] = (0.0, 0.0)

    def recount(self) -> None:
        before_w = self.counted_w
        counts_w = self.by_node.values()
        self.counted_w = (
            max((count_w[0] for count_w in counts_w), default=0.0),
            max((max(count_w) for count_w in counts_w), default=0.0),
        )
        for account in self.accounts:
            kind = account.budget.lasting
            account.counted_w += self.counted_w[kind] - before_w[kind]

    def most_w(self) -> float:
        """The highest cap that every budget has room for. Raises come in whole watts.

        A budget that falls short has room for nothing. Its count may be a mere precaution, above
        caps that do fit, so even a raise that stays under the count could break it.
        """
        most_w = math.inf
        for account in self.accounts:
            room_w = math.floor(account.budget.limit_w - account.counted_w + _ROUNDING_W)
            if room_w < 0:
                return -math.inf
            most_w = min(most_w, self.counted_w[account.budget.lasting] + room_w)
        return most_w


@dataclass
class _Node:
    first: GrantId
    latest: Grant
    heartbeat: int = -1
    was_granted: bool = False
    fenced: bool = False
    standings: dict[str, Standing] = field(default_factory=dict)
    unacknowledged: list[Grant] = field(default_factory=list)


class Ledger:
    """Counts each device at the most that it could be capped at, and grants only what fits.

    Once a budget's shortfall is zero it holds, whatever messages are lost, late or repeated:

    - a device counts at the highest of its node's report and every unacknowledged grant;
    - only a newer heartbeat lowers a count, never time;
    - a node's first grant changes nothing. Until the node acknowledges it, an earlier
      coordinator's grant may still land, so its devices count at their highest caps;
    - if a node has heard from a higher epoch, the ledger takes a higher one still.
    """

    def __init__(self, epoch: int, budget_id: str | None = None) -> None:
        self.budget_id = budget_id
        self._last = GrantId(epoch, 0)
        self._nodes: dict[str, _Node] = {}
        self._lines: dict[str, _Line] = {}
        self._accounts: dict[Hashable, _Account] = {}

    @property
    def epoch(self) -> int:
        return self._last.epoch

    def change_budget_id(self, budget_id: str | None) -> None:
        """`restore` moves caps unseen, so for new budgets every device must be read again."""
        self.budget_id = budget_id
        for name, node in self._nodes.items():
            node.standings = {d: s._replace(rest_w=s.most_w) for d, s in node.standings.items()}
            self._recount(name)

    def open(self, key: Hashable, budget: Budget) -> None:
        """Start to keep a budget, or replace the one of this key."""
        self.close(key)
        account = self._accounts[key] = _Account(budget)
        for device in budget.devices:
            line = self._lines.setdefault(device, _Line())
            line.accounts.append(account)
            account.counted_w += line.counted_w[budget.lasting]

    def close(self, key: Hashable) -> None:
        account = self._accounts.pop(key, None)
        if account:
            for device in account.budget.devices:
                self._lines[device].accounts.remove(account)
                self._drop_if_unused(device)

    def expect(self, name: str, most_w: Mapping[str, float]) -> None:
        """Count the devices of a node that an earlier coordinator knew, before it is heard."""
        node = self._node(name)
        node.standings = {device: Standing(w, w) for device, w in most_w.items()} | node.standings
        self._recount(name)

    def forget(self, name: str) -> None:
        """The node is gone, and its watts are free."""
        self.forget_devices(name, list(self._node(name).standings))
        del self._nodes[name]

    def forget_devices(self, name: str, devices: Collection[str]) -> None:
        """The node can no longer move these devices, and its word on them no longer counts."""
        standings = self._node(name).standings
        for device in devices:
            if standings.pop(device, None):
                del self._lines[device].by_node[name]
                self._lines[device].recount()
                self._drop_if_unused(device)

    def on_report(
        self, name: str, heartbeat: int, acknowledged: GrantId | None, now: Mapping[str, Standing]
    ) -> bool:
        """Take a node's heartbeat. Returns False, and changes nothing, if a newer one came first.

        A device that it leaves out keeps its count.
        """
        node = self._node(name)
        if heartbeat <= node.heartbeat:
            return False
        if acknowledged is not None and _is_outranked(node, acknowledged):
            self._last = max(self._last, GrantId(acknowledged.epoch + 1, 0))
            node.first = self._next_id()
            node.latest = Grant(node.first)
        node.heartbeat = heartbeat
        node.standings.update(now)
        node.fenced = acknowledged is not None and node.first <= acknowledged
        if acknowledged is not None and node.fenced:
            node.unacknowledged = [g for g in node.unacknowledged if g.id > acknowledged]
        self._recount(name)
        return True

    def grant(self, name: str, wanted_w: Mapping[Seat, float], governed: bool = True) -> Grant:
        """The node's next grant: every cut, and as much of each raise as all budgets allow.

        A node that is not `governed` by the administrator's budgets is not told of them.
        """
        node = self._node(name)
        node.was_granted = True
        if not node.fenced:
            return node.latest
        caps_w = []
        for seat, wish_w in wanted_w.items():
            if seat.device not in node.standings:
                continue
            line = self._lines[seat.device]
            high_w, rest_w = line.by_node[name]
            cap_w = wish_w if wish_w <= high_w else max(high_w, min(wish_w, line.most_w()))
            if cap_w > high_w:
                line.by_node[name] = (cap_w, rest_w)
                line.recount()
            caps_w.append((seat, cap_w))
        budget_id = self.budget_id if governed else None
        if (tuple(caps_w), budget_id) != node.latest[1:]:
            node.latest = Grant(self._next_id(), tuple(caps_w), budget_id)
            node.unacknowledged.append(node.latest)
        return node.latest

    def latest(self, name: str) -> Grant:
        """The grant that the node was last given, to be sent again."""
        node = self._node(name)
        node.was_granted = True
        return node.latest

    def is_settled(self, name: str) -> bool:
        """Whether the node has acknowledged all that it was granted."""
        node = self._node(name)
        return node.fenced and not node.unacknowledged

    def was_told_budget_id(self, name: str) -> bool:
        return self._node(name).latest.budget_id == self.budget_id

    def is_fenced(self, name: str) -> bool:
        """Whether no earlier coordinator's grant can land on the node any more."""
        return self._node(name).fenced

    def devices_of(self, name: str) -> set[str]:
        return set(self._node(name).standings)

    def counted_w(self, device: str, lasting: bool = True) -> float:
        return self._lines[device].counted_w[lasting]

    def shortfall_w(self, key: Hashable) -> float:
        """The watts by which the caps may still exceed a budget."""
        account = self._accounts[key]
        over_w = account.counted_w - account.budget.limit_w
        return over_w if over_w > _ROUNDING_W else 0.0

    def _node(self, name: str) -> _Node:
        if name not in self._nodes:
            first = self._next_id()
            self._nodes[name] = _Node(first, Grant(first))
        return self._nodes[name]

    def _next_id(self) -> GrantId:
        # One sequence for all nodes, so that a forgotten node that returns is not sent old numbers.
        self._last = GrantId(self._last.epoch, self._last.number + 1)
        return self._last

    def _recount(self, name: str) -> None:
        node = self._nodes[name]
        counts_w = {
            device: standing.high_w if node.fenced else standing.most_w
            for device, standing in node.standings.items()
        }
        for grant in node.unacknowledged:
            for seat, cap_w in grant.caps_w:
                if seat.device in counts_w:
                    counts_w[seat.device] = max(counts_w[seat.device], cap_w)
        for device, count_w in counts_w.items():
            line = self._lines.get(device) or self._lines.setdefault(device, _Line())
            counted_w = (count_w, node.standings[device].rest_w)
            if line.by_node.get(name) != counted_w:
                line.by_node[name] = counted_w
                line.recount()

    def _drop_if_unused(self, device: str) -> None:
        if not (self._lines[device].accounts or self._lines[device].by_node):
            del self._lines[device]


def _is_outranked(node: _Node, acknowledged: GrantId) -> bool:
    """Whether an earlier coordinator had an epoch as high, as when the clock was set back."""
    if not node.was_granted:
        return acknowledged.epoch >= node.first.epoch
    return acknowledged > node.latest.id
