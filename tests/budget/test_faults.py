import pytest

from raypower.budget.ledger import Ledger
from tests.faults import Broken, survive

EVENTS = 3000


@pytest.mark.parametrize("seed", range(12))
def test_budgets_hold_after_every_write_and_control_resumes(seed):
    assert survive(seed, EVENTS) > 10


class Unordered(Ledger):
    def on_report(self, name, heartbeat, acknowledged, now):
        self._node(name).heartbeat = -1
        return super().on_report(name, heartbeat, acknowledged, now)


class Uncounted(Ledger):
    def on_report(self, name, heartbeat, acknowledged, now):
        self._node(name).unacknowledged.clear()
        return super().on_report(name, heartbeat, acknowledged, now)


class Unfenced(Ledger):
    def _recount(self, name):
        self._nodes[name].fenced |= self._nodes[name].heartbeat >= 0
        super()._recount(name)


@pytest.mark.parametrize("ledger_class", [Unordered, Uncounted, Unfenced])
def test_a_budget_breaks_without_the_ordering_the_counting_or_the_epoch_rule(ledger_class):
    with pytest.raises(Broken):
        for seed in range(200):
            survive(seed, EVENTS, ledger_class)
