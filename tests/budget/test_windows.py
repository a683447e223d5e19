import numpy as np
import pytest
from msgspec.structs import replace

from raypower.budget import windows
from raypower.budget.windows import LEAD_S, Cut
from raypower.protocol.windows import Window

WINDOW = Window(id="w", level="cluster", limit_w=700, from_s=10_000, until_s=20_000, found_w=1000)


def limit_w(window, time_s, standing_w=None):
    return Cut(window, windows.depth(window, time_s)).limit_w(standing_w)


@pytest.mark.parametrize("ramp_s", [0, 3, 25, 90, 3600])
def test_the_steps_are_few_come_early_and_stay_under_the_straight_ramps(ramp_s):
    window = replace(WINDOW, ramp_s=ramp_s)
    corners_s = [10_000 - ramp_s - 1e-6, 10_000, 20_000, 20_000 + ramp_s + 1e-6]
    times_s = np.arange(5000.25, 25_000)
    limits_w = np.array([limit_w(window, time_s) for time_s in times_s])
    for later_s in (0, LEAD_S):
        assert (limits_w <= np.interp(times_s + later_s, corners_s, [1000, 700, 700, 1000])).all()
    assert limits_w.min() == 700
    assert len(set(limits_w)) <= 11
    applies = [time_s for time_s in times_s if windows.depth(window, time_s)]
    assert applies[0] == pytest.approx(10_000 - ramp_s - LEAD_S, abs=1)
    assert applies[-1] == pytest.approx(20_000 + ramp_s, abs=1)


def test_a_ramp_begins_at_the_lower_of_the_standing_limit_and_the_caps_found():
    assert [Cut(WINDOW, 0.5).limit_w(w) for w in (None, 900, 5000, 600)] == [850, 800, 850, 700]


def test_a_ramp_that_was_set_late_is_steeper_and_its_way_up_is_not():
    window = replace(WINDOW, ramp_s=1000, set_s=9800)
    assert [limit_w(window, s) for s in (9800, 9895, 10_000, 20_500)] == [970, 820, 700, 850]


def test_nodes_that_join_lower_a_limit_at_the_wall():
    cut = Cut(replace(WINDOW, overhead_w=200), 1)
    assert [cut.limit_w(None, overhead_w) for overhead_w in (100, 200, 300)] == [700, 700, 600]
