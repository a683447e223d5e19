"""A job's saving, from the keepers' readings to its state and its record."""

import pytest

from raypower.protocol.messages import Step
from raypower.protocol.telemetry import Telemetry
from raypower.report.record import RecordWriter, header, read_record
from raypower.report.summary import summarise
from tests.fakes import FakeGpu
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


def test_a_long_step_is_judged_by_all_its_readings_and_not_by_the_wait_at_its_end(monkeypatch):
    rig = Rig()
    job = rig.start(mode="gpu-red", warmup_steps=10, prove=True, proof_block_s=60)
    is_waiting = False
    monkeypatch.setattr(
        FakeGpu, "telemetry", lambda gpu: Telemetry(power_w=150 if is_waiting else gpu.watts - 10)
    )
    true_j = 0.0
    for number in range(1, 60):
        caps_w = rig.caps_w()
        # The caps cost no time, and the GPUs wait for the last tenth of each step.
        true_j += 4.5 * (4 * 650 - sum(caps_w))
        is_waiting = False
        rig.beat(9)
        is_waiting = True
        for rank, appetite in enumerate(APPETITES):
            marks_s = (0.001, 4 * appetite * (650 / caps_w[rank]) ** 0.5)
            job.post(rank, steps=[Step(number, rig.now_s - 4.5, 5.0, marks_s)])
        rig.beat()
    assert job.state["saving"]["saved_j"] == pytest.approx(true_j, rel=0.2)
