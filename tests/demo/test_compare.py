import numpy as np
import pytest

from raypower.demo.compare import Log, compare

BEFORE, AFTER = range(40, 120), range(120, 400)
GPU = {"rank": 0, "id": "a", "node": "n", "clock_mhz": 1700, "lead_s": 0, "cap_w": 1, "power_w": 1}
STATES = [{"step": step, "gpus": [GPU]} for step in (None, 50, 200)]


def compared(steps_s, power_w):
    log = Log(np.cumsum([0, *steps_s]), np.cumsum([0, *(steps_s * power_w)]))
    return compare(log, STATES, BEFORE, AFTER)


def test_every_step_after_the_warm_up_counts_the_first_and_a_baselines_too():
    steps_s, power_w = np.full(400, 0.2), np.full(400, 700.0)
    steps_s[120] += 0.56
    power_w[121:] = 630
    power_w[200:260] = 700
    result = compared(steps_s, power_w)
    assert result["throughput_change"] == pytest.approx(1 / 1.01 - 1)
    assert result["power_change"] == pytest.approx(-0.1 * 219 * 0.2 / 56.56)


def test_the_interval_covers_the_true_change_about_95_times_in_100():
    random, covered, widths = np.random.default_rng(0), 0, []
    for _ in range(300):
        # Each disturbance lasts five steps.
        noise = np.repeat(random.normal(1, 0.01, 80), 5)
        steps_s = np.where(np.arange(400) < 120, 0.2, 0.202) * noise
        low, high = compared(steps_s, np.full(400, 700.0))["throughput_interval"]
        covered += low < 1 / 1.01 - 1 < high
        widths.append(high - low)
    assert 280 <= covered <= 298
    assert np.mean(widths) < 0.015
