"""The energy history through faults, and proof that the model can see energy lost or doubled."""

import pytest

from raypower.coordinator.history_writer import HistoryWriter
from tests.system.energy import account

EVENTS = 60


@pytest.mark.parametrize("seed", range(2))
def test_the_history_has_what_the_counters_have_and_gives_it_to_the_right_users(seed):
    outcome = account(seed, EVENTS)
    assert abs(outcome.error) < 0.01
    # Work that begins or ends while its agent is frozen, or gone, is noticed late.
    assert outcome.misplaced < 0.06
    assert len(outcome.recorded_j) > 4


@pytest.mark.slow
def test_it_sees_energy_counted_twice_by_a_coordinator_that_goes_on_from_old_meters(monkeypatch):
    saved_meters = HistoryWriter.saved_meters
    first = []

    def outdated(writer, folder):
        first.extend(filter(None, [saved_meters(writer, folder)]))
        return first[0] if first else None

    monkeypatch.setattr(HistoryWriter, "saved_meters", outdated)
    assert account(0, EVENTS).error > 0.1
