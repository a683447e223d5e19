import pytest

from raypower.budget.ledger import Budget, Ledger, Standing
from raypower.protocol.grants import GrantId, Seat

A, B = Seat("job", "a"), Seat("job", "b")


def hear(ledger, node, number, high_w, acknowledged=None):
    acknowledged = acknowledged or ledger.latest(node).id
    return ledger.on_report(node, number, acknowledged, {node[1]: Standing(high_w, 700)})


def granted_w(ledger, node, seat, wanted_w):
    return dict(ledger.grant(node, {seat: wanted_w}).caps_w)[seat]


@pytest.fixture
def ledger():
    """Two nodes of one GPU, each at 600 W of a 1200 W budget."""
    ledger = Ledger(epoch=7)
    ledger.open("job", Budget(1200, ("a", "b")))
    hear(ledger, "na", 1, 600)
    hear(ledger, "nb", 1, 600)
    return ledger


def test_a_raise_waits_until_the_cut_is_read_back(ledger):
    ledger.grant("na", {A: 550})
    assert granted_w(ledger, "nb", B, 650) == 600
    hear(ledger, "na", 2, 600)
    assert granted_w(ledger, "nb", B, 650) == 600
    hear(ledger, "na", 3, 570)
    assert granted_w(ledger, "nb", B, 650) == 630


def test_an_unacknowledged_raise_still_counts(ledger):
    before = ledger.latest("nb").id
    hear(ledger, "na", 2, 500)
    assert granted_w(ledger, "nb", B, 700) == 700
    hear(ledger, "nb", 2, 600, before)
    assert granted_w(ledger, "na", A, 600) == 500


def test_a_late_heartbeat_is_ignored_though_it_acknowledges_the_same_grant(ledger):
    assert hear(ledger, "na", 5, 600)
    assert not hear(ledger, "na", 4, 400)
    assert granted_w(ledger, "nb", B, 700) == 600


def test_a_node_counts_at_its_highest_until_it_acknowledges_this_epoch(ledger):
    hear(ledger, "na", 2, 400, GrantId(6, 99))
    assert (ledger.grant("na", {A: 500}).caps_w, ledger.shortfall_w("job")) == ((), 100)
    hear(ledger, "na", 3, 400)
    assert ledger.shortfall_w("job") == 0


def test_a_gpu_that_two_nodes_report_counts_once_at_the_higher(ledger):
    hear(ledger, "ma", 1, 650)
    assert ledger.shortfall_w("job") == 50
    ledger.forget("ma")
    assert ledger.shortfall_w("job") == 0
