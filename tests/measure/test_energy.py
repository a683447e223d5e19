"""One GPU's meter."""

import pytest

from raypower.measure.energy import GpuMeter, Readout


def totals(charges, field="energy_j"):
    users = {charge.user for charge in charges}
    return {u: pytest.approx(sum(getattr(c, field) for c in charges if c.user == u)) for u in users}


def started(user="a", counter_j=1e6, power_w=500.0):
    meter = GpuMeter(user)
    meter.count(0, Readout(counter_j, power_w, 700))
    return meter


def test_the_counter_is_believed_before_the_sensor():
    assert totals(started().count(2, Readout(1e6 + 900, 500, 700))) == {"a": 900}


def test_a_gap_is_filled_and_marked_and_then_corrected_by_the_counter():
    meter = started()
    charges = meter.count(10, Readout())
    assert totals(charges) == totals(charges, "estimated_j") == {"a": 5000}
    charges += meter.count(2, Readout(1e6 + 1200, 100, 700))
    assert totals(charges) == {"a": 1200}
    assert totals(charges, "estimated_j") == {"a": 0}
    assert totals(charges, "gpu_s") == {"a": 12}


def test_a_correction_goes_to_the_user_whose_time_was_unread():
    meter = started("idle", power_w=70)
    charges = meter.count(600, Readout())
    meter.hand_over("job", 600)
    charges += meter.count(2, Readout(1e6 + 300_000 + 1200, 600, 700))
    by_job = sum(charge.energy_j for charge in charges if charge.user == "job")
    assert by_job == pytest.approx(1200, rel=0.05)
    assert sum(charge.energy_j for charge in charges) == pytest.approx(301_200)


def test_a_correction_leaves_no_user_with_less_than_nothing():
    meter = started("a")
    charges = meter.count(2, Readout())
    meter.hand_over("b", 500)
    charges += meter.count(20, Readout(power_w=500))
    charges += meter.count(2, Readout(1e6 + 600, 50, 700))
    assert all(sum(c.energy_j for c in charges if c.user == user) > 0 for user in "ab")
    assert sum(charge.energy_j for charge in charges) == pytest.approx(600)


@pytest.mark.parametrize("counter_j", [5.0, 9e9], ids=["starts again", "jumps"])
def test_a_counter_that_breaks_is_bridged_by_the_sensor_and_then_followed(counter_j):
    meter = started()
    charges = meter.count(2, Readout(counter_j, 500, 700))
    charges += meter.count(2, Readout(counter_j + 800, 500, 700))
    assert totals(charges) == {"a": 1800}


def test_readings_out_of_order_count_nothing_twice():
    meter = started()
    charges = [c for j in (1000, 400, 2000) for c in meter.count(1, Readout(1e6 + j, 500, 700))]
    assert totals(charges) == {"a": 2000}


def test_time_with_nothing_to_guess_by_is_unread_and_not_zero_watts():
    assert totals(GpuMeter("a").count(20, Readout()), "unread_s") == {"a": 20}
    assert totals(GpuMeter("a").count(20, Readout(), others_w=300), "estimated_j") == {"a": 6000}
    week = started(counter_j=None).count(7 * 86_400, Readout(power_w=500))
    assert totals(week) == {"a": 500 * 1200}
    assert totals(week, "unread_s") == {"a": 7 * 86_400 - 1200}


def test_a_gpu_that_stays_silent_is_guessed_at_for_twenty_minutes_in_all():
    meter = started()
    charges = [charge for _ in range(360) for charge in meter.count(10, Readout())]
    assert totals(charges) == {"a": 500 * 1200}
    assert totals(charges, "unread_s") == {"a": 2400}


def test_a_slow_counter_does_not_overrule_a_long_run_of_sensor_readings():
    meter = started()
    charges = [charge for _ in range(99) for charge in meter.count(2, Readout(power_w=500))]
    charges += meter.count(2, Readout(1e6 + 0.75 * 100_000, 500, 700))
    assert totals(charges) == {"a": 100_000}
