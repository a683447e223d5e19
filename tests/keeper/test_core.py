import pytest

from raypower.control.ledger import Grant, GrantId, Seat
from raypower.keeper.journal import Journal, JournalError
from raypower.keeper.messages import Claim, Request
from raypower.keeper.process import Process
from tests.fakes import FakeHost

PIDS = {"a": 1, "b": 2}


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path / "journal.json")


def claim(host, *names, owner="job", **limits):
    claims = [Claim(seat=Seat(owner, n), worker=Process(PIDS[n], 0), **limits) for n in names]
    return host.keeper.handle(Request(claim=claims))


def grant(host, number, owner="job", epoch=1, **caps_w):
    caps = tuple((Seat(owner, name), cap_w) for name, cap_w in caps_w.items())
    return host.keeper.handle(Request(grant=Grant(GrantId(epoch, number), caps)))


def test_only_claimed_devices_are_written_and_only_for_their_owner(host):
    claim(host, "a")
    grant(host, 1, owner="other", a=300)
    grant(host, 2, a=500, b=500)
    assert host.writes == [("a", 500)]


def test_a_held_device_is_refused_to_a_second_job(host):
    claim(host, "a")
    [(seat, cause)] = claim(host, "a", owner="other").refused
    assert seat.owner == "other"
    assert "held for another worker" in cause


def test_no_cap_goes_under_the_floor_or_above_the_value_found(host):
    claim(host, "a", "b", min_cap_w=400)
    grant(host, 1, a=100, b=700)
    assert host.caps_w() == [400, 650]


def test_max_cap_w_allows_a_cap_above_the_value_found(host):
    claim(host, "a", max_cap_w=680)
    grant(host, 1, a=700)
    assert host.caps_w() == [680, 650]


def test_the_value_found_and_the_grant_are_on_disk_before_the_write(host):
    seen = []
    host.after_write = lambda: seen.append(Journal.load(host.journal_path))
    claim(host, "a")
    grant(host, 1, a=500)
    assert (seen[0].entries["a"].found_w, seen[0].grant) == (650, (1, 1))


def test_cuts_are_written_before_raises(host):
    claim(host, "a", "b")
    grant(host, 1, a=500, b=600)
    grant(host, 2, a=600, b=500)
    assert host.writes[2:] == [("b", 500), ("a", 600)]


def test_older_grants_are_refused_also_after_a_restart(host):
    claim(host, "a")
    grant(host, 5, epoch=2, a=500)
    host.restart_keeper()
    grant(host, 4, epoch=2, a=600)
    assert grant(host, 9, epoch=1, a=600).acknowledged == (2, 5)
    assert host.writes == [("a", 500)]


def test_a_workers_exit_restores_its_device_and_ends_its_grants(host):
    claim(host, "a", "b")
    grant(host, 1, a=500, b=500)
    host.exited.add(PIDS["a"])
    host.keeper.watch()
    grant(host, 2, a=400, b=500)
    assert host.caps_w() == [650, 500]


def test_a_restarted_keeper_restores_the_dead_and_keeps_the_living(host):
    claim(host, "a", "b")
    grant(host, 1, a=500, b=500)
    host.exited.add(PIDS["a"])
    host.restart_keeper()
    host.keeper.watch()
    assert host.caps_w() == [650, 500]


def test_a_failed_restore_is_retried_and_blocks_no_other_device(host):
    claim(host, "a", "b")
    grant(host, 1, a=500, b=500)
    host.gpus["a"].broken = True
    host.exited.update(PIDS.values())
    assert host.keeper.handle(Request()).devices["a"].error == "a refuses writes"
    assert host.caps_w() == [500, 650]
    host.gpus["a"].broken = False
    host.keeper.watch()
    assert host.caps_w() == [650, 650]
    assert not host.keeper.holds_devices


def test_a_cut_that_failed_is_not_reported_as_made(host):
    claim(host, "a")
    host.gpus["a"].broken = True
    assert grant(host, 1, a=500).devices["a"].hold.high_w == 650


def test_a_journal_that_cannot_be_written_stops_grants_but_no_restore(host):
    claim(host, "a")
    grant(host, 1, a=500)
    host.journal_path.with_suffix(".draft").mkdir()
    assert grant(host, 2, a=400).acknowledged == (1, 1)
    host.exited.add(PIDS["a"])
    host.keeper.watch()
    assert host.writes == [("a", 500), ("a", 650)]


def test_a_damaged_journal_is_named_and_kept(host):
    host.journal_path.write_text('{"entries": {"a": ')
    with pytest.raises(JournalError, match=r"journal\.json is damaged"):
        host.restart_keeper()
    assert host.journal_path.read_text() == '{"entries": {"a": '
