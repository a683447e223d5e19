"""A job's saving, from the keepers' readings to its state and its record."""

import pytest

from raypower.report.record import RecordWriter, header, read_record
from raypower.report.summary import summarise
from tests.rig import APPETITES, Rig


def train(rig, steps):
    """Returns the joules truly saved. The rig's GPUs draw 10 W less than their caps."""

    def step_j(caps_w):
        step_s = 0.001 + max(a * (650 / w) ** 0.5 for a, w in zip(APPETITES, caps_w, strict=True))
        return step_s * sum(cap_w - 10 for cap_w in caps_w)

    saved_j = 0.0
    for _ in range(steps):
        saved_j += step_j([650] * 4) - step_j(rig.caps_w())
        rig.train(1)
    return saved_j


def assert_measured(saving, true_j):
    assert 0 < saving["low_j"] <= true_j <= saving["high_j"]
    assert saving["saved_j"] == pytest.approx(true_j, rel=0.1)


def test_it_adds_up_over_attempts_modes_and_coordinators(tmp_path):
    rig = Rig()
    job = rig.start(mode="gpu-red", warmup_steps=20)
    first_j = train(rig, 100)
    assert job.state["saving"] is None
    first_j += train(rig, 240)
    assert_measured(job.state["saving"], first_j)

    job.end()
    assert_measured(job.state["saving"], first_j)
    job.begin()
    first_j += train(rig, 150)
    assert_measured(job.state["saving"], first_j)

    rig.restart_coordinator()
    second_j = train(rig, 150)
    saving = job.state["saving"]
    assert_measured(saving, second_j)
    for mode in ("gpu-realloc", "observe"):
        rig.do.mode(job.spec.id, mode)
        rig.train(5)
        assert job.state["saving"] == saving

    job.word.outcome = "finished"
    job.announce()
    RecordWriter(tmp_path / "run", header("id", "name", {}, simulated=True)).add(job.lines)
    assert_measured(summarise(read_record(tmp_path / "run"))["saving"], first_j + second_j)
