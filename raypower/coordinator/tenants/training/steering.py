"""An attempt under control: its controller, its budgets in the ledger, and its CPUs' loans."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.budget.ledger import Budget, Ledger
from raypower.config import Config
from raypower.control import Decision, Gpu, Sample
from raypower.control.advice import Advisor
from raypower.control.bounds import Bounds
from raypower.control.slosh import Lender
from raypower.control.tenant_controller import TenantController
from raypower.coordinator.nodes import SILENCE_S, Site
from raypower.measure.lateness import MeasuredStep
from raypower.protocol.grants import Seat
from raypower.protocol.ids import loan_id
from raypower.protocol.keeper import Hold


class OwnBudget(NamedTuple):
    """One of a job's own budgets: on one `node`, or on all."""

    node: str | None
    limit_w: float
    gpus: Sequence[int]


class Steering:
    """Asks for no cap until its controller has been given its shares of the budget tree."""

    def __init__(
        self,
        owner: str,
        config: Config,
        gpus: Sequence[Gpu],
        sites: Mapping[str, Site],
        ledger: Ledger,
        controller: TenantController,
    ) -> None:
        self.owner, self.config, self.gpus = owner, config, gpus
        self.controller = controller
        self.budgets: list[OwnBudget] = []
        self._ledger = ledger
        self._sites = {gpu.node: sites[gpu.node] for gpu in gpus}
        self._advisor = Advisor(config)
        self._lenders = {node: Lender() for node in self._sites if config.mode == "cpu-slosh"}
        self._lending: set[str] = set()
        self._credit_w: dict[str, float] = {}
        self._wanted_w: Floats | None = None
        self._open_budgets()

    def set_budget(self, config: Config) -> None:
        self.controller.set_bounds(budget_w=config.budget_w)
        self.config = config
        self._open_budgets()

    def close(self) -> None:
        for budget in self.budgets:
            self._ledger.close((self.owner, budget.node))

    def shortfall_w(self, budget: OwnBudget) -> float:
        return self._ledger.shortfall_w((self.owner, budget.node))

    def set_uniform(self, is_uniform: bool) -> bool:
        """Returns whether that is a change."""
        if not self.controller.has_shares or is_uniform == self.controller.is_uniform:
            return False
        self.controller.set_uniform(is_uniform)
        return True

    def observe(self, sample: Sample) -> Decision | None:
        if not self.controller.has_shares:
            return None
        if self._lenders:
            held = MeasuredStep(sample).held
            for node, members in self.controller.bounds.nodes.items():
                self._lenders[node].see_step(bool(held[members].any()))
        decision = self.controller.observe(sample)
        self._advisor.see(sample.step_s, self.controller.tuned_w)
        return decision

    def tend(self, now_s: float) -> str | None:
        """Follow what the nodes report. Returns why the bounds changed, if they did."""
        if self.controller.pin(self._immovable_w(now_s)):
            return "the GPUs whose caps cannot be moved have changed"
        if (lending := {node for node in self._sites if self._loan(node)}) != self._lending:
            self._lending = lending
            self._open_budgets()
        for node, lender in self._lenders.items():
            lender.update(self._sites[node].cpu_use, now_s)
        credit_w = {node: watts for node in lending if (watts := self._lent_w(node))}
        if credit_w == self._credit_w or not self._lenders:
            return None
        self._credit_w = credit_w
        self.controller.set_credit(credit_w)
        return f"the CPUs now lend {sum(credit_w.values()):.0f} W"

    def settle(self) -> Floats | None:
        """Take the controller's caps as the ones wanted. Returns them if they have changed."""
        if not self.controller.has_shares:
            return None
        # Whole watts, where the floor allows.
        wanted_w = np.maximum(
            np.floor(self.controller.caps_w + 1e-7), self.controller.bounds.floor_w
        )
        if self._wanted_w is not None and (wanted_w == self._wanted_w).all():
            return None
        self._wanted_w = wanted_w
        return np.asarray(wanted_w)

    def wanted_w(self, node: str, ranks: Iterable[int]) -> dict[Seat, float]:
        if self._wanted_w is None:
            return {}
        wanted_w = {Seat(self.owner, self.gpus[i].id): float(self._wanted_w[i]) for i in ranks}
        # A credit that has been withdrawn is first taken from the GPUs.
        if node in self._lending and (self._asked_w(node) or node not in self._credit_w):
            wanted_w[Seat(self.owner, loan_id(node))] = -self._asked_w(node)
        return wanted_w

    def advice(self, paused: bool) -> list[str]:
        advice, config = self._advisor.advice(), self.config
        ceiling_w = self.controller.bounds.ceiling_w
        if config.mode != "gpu-red" and self.controller.is_uniform:
            advice.append(
                f"with one cap for all, {config.mode} keeps the budget and gains no speed by "
                "balancing; gpu-red would save energy"
            )
        elif config.mode != "gpu-red" and np.allclose(self.controller.baseline_w, ceiling_w):
            advice.append(
                f"every GPU is already at its ceiling, so {config.mode} can only lower "
                "the leaders, "
                f"as gpu-red does. To gain speed, set budget_w below {ceiling_w.sum():g}, "
                "or max_cap_w above the caps found if the GPUs allow it"
            )
        if under := self.under_floor():
            advice.append(
                f"{under} GPUs are under the job's floor, as the budgets have no room for it"
            )
        if paused and self._credit_w:
            advice.append(
                "while the job is paused, its CPUs stay limited; `raypower resume` frees them"
            )
        for node, lender in self._lenders.items():
            if refusal := self._sites[node].refused.get((self.owner, loan_id(node))):
                advice.append(f"cpu-slosh goes on as gpu-realloc, with no CPU control: {refusal}")
            elif node in self._lending and node not in self._credit_w and self._sites[node].cpu_use:
                why = lender.why_not or "a lower limit has saved no watts yet"
                advice.append(
                    f"cpu-slosh frees nothing, as {why}; if that lasts, set mode to gpu-realloc"
                )
        return list(dict.fromkeys(advice))

    def under_floor(self) -> int:
        holds = filter(None, self._current_holds())
        return sum(not hold.lost and hold.high_w < hold.floor_w - 1 for hold in holds)

    @property
    def is_let_go(self) -> bool:
        """Whether a keeper has seen one of the workers exit."""
        return any(hold is None or hold.owner != self.owner for hold in self._current_holds())

    def _immovable_w(self, now_s: float) -> dict[int, float]:
        """Silence changes nothing, unless a cut is due that the silent GPUs cannot take."""
        lost_w: dict[int, float] = {}
        silent_w: dict[int, float] = {}
        for node, members in self.controller.bounds.nodes.items():
            site = self._sites[node]
            is_silent = now_s - site.heard_s > SILENCE_S
            for index in members:
                name = self.gpus[index].id
                hold = site.device(name).hold
                is_lost = bool(hold and hold.lost) or site.is_unread(name)
                if hold and (is_lost or is_silent):
                    stuck_w = lost_w if is_lost else silent_w
                    stuck_w[index] = self._ledger.counted_w(name, lasting=False)
        if not silent_w:
            return lost_w
        were_pinned = not silent_w.keys().isdisjoint(self.controller.pinned_w)
        if were_pinned or not self.controller.has_room_for(silent_w):
            return lost_w | silent_w
        return lost_w

    def _current_holds(self) -> Iterable[Hold | None]:
        return (self._sites[gpu.node].device(gpu.id).hold for gpu in self.gpus)

    def borrows(self, node: str) -> bool:
        refused = (self.owner, loan_id(node)) in self._sites[node].refused
        return node in self._lenders and not refused

    def _loan(self, node: str) -> Hold | None:
        hold = self._sites[node].device(loan_id(node)).hold
        return hold if hold and hold.owner == self.owner else None

    def _asked_w(self, node: str) -> float:
        hold, lender = self._loan(node), self._lenders.get(node)
        if not (hold and lender and lender.is_lending) or hold.lost:
            return 0.0
        most_w = self.config.max_slosh_w * len(self.controller.bounds.nodes[node])
        return math.floor(min(most_w, -hold.floor_w))

    def _lent_w(self, node: str) -> float:
        hold = self._loan(node)
        return min(self._asked_w(node), -hold.high_w) if hold else 0.0

    def _open_budgets(self) -> None:
        """The CPUs count in each at minus what they lend, so the ledger orders their writes too."""
        self.close()
        own = Bounds(self.config, self.gpus)
        self.budgets = [OwnBudget(None, own.budget_w, range(len(self.gpus)))]
        self.budgets += [OwnBudget(n, w, own.nodes[n]) for n, w in own.node_budgets_w.items()]
        self._lending = {node for node in self._sites if self._loan(node)}
        for node, limit_w, members in self.budgets:
            loans = [loan_id(n) for n in self._lending if node in (None, n)]
            devices = [*(self.gpus[index].id for index in members), *loans]
            self._ledger.open((self.owner, node), Budget(limit_w, devices))
