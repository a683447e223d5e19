"""A budget window on real Ray, judged by the simulated devices' own write logs."""

import time

import pytest

from tests.builders import eventually

pytestmark = [pytest.mark.ray, pytest.mark.slow]

CONFIG = "{devices: simulated, cap_others_on: all}"


def totals_w(ray, since_s, until_s):
    """The sum of the caps at the first of these Unix times, and after each write until the last."""
    offset_s = time.time() - time.monotonic()
    logs = list(ray.cluster.folder.glob("state/*/sim-*/*.writes"))
    assert len(logs) == len(ray.caps_w())
    writes = sorted(
        (*map(float, line.split()), log) for log in logs for line in log.read_text().splitlines()
    )
    caps_w = dict.fromkeys(logs, 700.0)
    totals = [sum(caps_w.values())]
    for at_s, cap_w, log in writes:
        caps_w[log] = cap_w
        if at_s + offset_s <= since_s:
            totals = [sum(caps_w.values())]
        elif at_s + offset_s < until_s:
            totals.append(sum(caps_w.values()))
    return totals


@pytest.mark.timeout(300)
def test_a_window_begins_and_ends_by_itself_though_the_coordinator_is_killed(ray, tmp_path):
    config = tmp_path / "cluster.yaml"
    config.write_text(CONFIG)
    assert ray.cli("up", config, "--wait", 90)["budgets"][0]["status"] == "no-limit"
    eventually(lambda: ray.cli("budget")["budgets"][0]["caps_w"] == 2800, timeout_s=60)

    [window] = ray.cli("budget", "cluster", "60%", "--from", time.time() + 20, "--for", "20s")[
        "windows"
    ]
    assert (window["limit_w"], window["until_s"] - window["from_s"]) == (1680, 20)
    eventually(lambda: time.time() > window["from_s"], timeout_s=60)
    [coordinator] = ray.processes("ray::Coordinator")
    coordinator.kill()
    eventually(lambda: time.time() > window["until_s"], timeout_s=60)
    eventually(lambda: sum(ray.caps_w()) == 2800, timeout_s=90)

    assert max(totals_w(ray, window["from_s"], window["until_s"])) <= 1680
    after = ray.cli("budget")
    assert (after["windows"], after["budgets"][0]["limit_w"]) == ([], None)
    ray.cli("down")
