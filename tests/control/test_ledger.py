import pytest

from raypower.control.ledger import Budget, GrantId, Ledger, Seat

A, B = Seat("job", "a"), Seat("job", "b")


def opened():
    ledger = Ledger(epoch=7)
    ledger.open("job", {"na": {A: 700}, "nb": {B: 700}}, [Budget(1200, (A, B))])
    return ledger


@pytest.fixture
def ledger():
    """Two nodes of one GPU, each at 600 W of a 1200 W budget."""
    ledger = opened()
    ledger.hear("na", 1, GrantId(7, 0), {A: 600})
    ledger.hear("nb", 1, GrantId(7, 0), {B: 600})
    return ledger


def granted_w(ledger, node, seat, wanted_w):
    return dict(ledger.grant(node, {seat: wanted_w}).caps_w)[seat]


def test_a_raise_waits_until_the_cut_is_read_back(ledger):
    cut = ledger.grant("na", {A: 550})
    assert granted_w(ledger, "nb", B, 650) == 600
    ledger.hear("na", 2, cut.id, {A: 600})
    assert granted_w(ledger, "nb", B, 650) == 600
    ledger.hear("na", 3, cut.id, {A: 570})
    assert granted_w(ledger, "nb", B, 650) == 630


def test_an_unacknowledged_raise_still_counts(ledger):
    ledger.hear("na", 2, GrantId(7, 0), {A: 500})
    assert granted_w(ledger, "nb", B, 700) == 700
    ledger.hear("nb", 2, GrantId(7, 0), {B: 600})
    assert granted_w(ledger, "na", A, 600) == 500


def test_a_late_heartbeat_is_ignored_though_it_acknowledges_the_same_grant(ledger):
    assert ledger.hear("na", 5, GrantId(7, 0), {A: 600})
    assert not ledger.hear("na", 4, GrantId(7, 0), {A: 400})
    assert granted_w(ledger, "nb", B, 700) == 600


def test_a_node_counts_at_its_ceiling_until_it_acknowledges_this_epoch():
    ledger = opened()
    ledger.hear("na", 1, GrantId(6, 99), {A: 400})
    ledger.hear("nb", 1, GrantId(7, 0), {B: 600})
    assert ledger.grant("na", {A: 500}).caps_w == ()
    assert [short_w for _, short_w in ledger.shortfalls_w("job")] == [100]
    ledger.hear("na", 2, GrantId(7, 0), {A: 400})
    assert [short_w for _, short_w in ledger.shortfalls_w("job")] == [0]


def test_a_closed_owner_gets_no_grant(ledger):
    ledger.close("job")
    assert ledger.grant("na", {A: 500}).caps_w == ()
