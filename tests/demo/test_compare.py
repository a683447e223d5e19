import pytest

from raypower.demo.run import STEPS, compare


def history(baseline):
    """Caps are cut by a tenth from step 70, but for the steps of `baseline`."""
    turns = [
        {"step": baseline.start, "reason": "measuring the baseline for 40 steps, as it is due"},
        {"step": baseline.stop, "reason": "back to the tuned caps, after the baseline"},
    ]
    for step in range(0, STEPS, 2):
        watts = 700 if step < 70 or step in baseline else 630
        gpu = {"rank": 0, "id": "a", "node": "n", "clock_mhz": 1700, "lead_s": 0}
        yield {
            "step": step,
            "step_s": 0.2,
            "gpus": [gpu | {"cap_w": watts, "power_w": watts}],
            "decisions": [turn for turn in turns if turn["step"] <= step],
        }


@pytest.mark.parametrize("start", [90, 135, 160, 200, 300])
def test_after_shows_the_tuned_caps_wherever_the_baseline_was_measured(start):
    assert compare(list(history(range(start, start + 40))))["power_change"] == pytest.approx(-0.1)
