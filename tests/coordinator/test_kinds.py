"""Jobs that cannot be balanced: those with steps but no marks, and those with no steps."""

import pytest

from raypower.protocol.blindness import Blindness
from raypower.report import page
from raypower.report.record import RecordWriter, header, read_record
from raypower.report.summary import summarise
from tests.rig import Rig, RigJob

THRIFTY = {"mode": "gpu-red", "max_slowdown": 0.05}


@pytest.fixture
def rig():
    return Rig()


def start_blind(rig, blindness=Blindness.GROUPS, **settings):
    job = rig.start(**settings)
    job.blindness = blindness.value
    return job


def record_of(job, folder):
    job.end()
    job.word.outcome = "finished"
    job.announce()
    writer = RecordWriter(folder / "run.jsonl", header("id", "name", {}, simulated=True))
    writer.add(job.lines, last=True)
    writer.end("finished", job.rig.now_s)
    return read_record(writer.path)


def slowdown(cap_w):
    return (650 / cap_w) ** 0.5 - 1


@pytest.mark.parametrize(
    ("gpus", "blindness"), [([0, 1, 2, 3], Blindness.GROUPS), ([0], Blindness.ONE_GPU)]
)
def test_gpu_red_spends_the_slowdown_on_one_common_cap_and_gives_it_back(rig, gpus, blindness):
    job = start_blind(rig, blindness, gpus=gpus, **THRIFTY)
    rig.train(120)
    [cap_w] = {rig.caps_w()[gpu] for gpu in gpus}
    assert 0.04 < slowdown(cap_w) < 0.051
    assert (job.state["control"], job.state["straggler"]) == ("uniform", None)
    job.end()
    assert rig.caps_w() == [650] * 4


def test_a_job_that_has_ended_is_not_offered_its_saving_again(rig, tmp_path):
    job = start_blind(rig, **THRIFTY)
    rig.train(120)
    record = record_of(job, tmp_path)
    assert job.state["diagnosis"]["gains"] is None
    assert record.findings[-1].diagnosis["gains"] is None


def test_one_gpu_with_marks_is_uniform_too(rig):
    job = rig.start(gpus=[0], **THRIFTY)
    rig.train(120)
    assert job.state["control"] == "uniform"
    assert 0.04 < slowdown(rig.caps_w()[0]) < 0.051


def test_a_budget_is_shared_evenly_when_no_gpu_can_be_told_from_another(rig):
    start_blind(rig, mode="gpu-realloc", budget_w=2200)
    rig.train(60)
    assert rig.caps_w() == [550] * 4
    assert max(rig.totals_w, default=0) <= 2200


@pytest.mark.parametrize("blindness", Blindness)
def test_each_blindness_has_a_reason_of_its_own_and_names_no_straggler(rig, blindness):
    job = start_blind(rig, blindness)
    rig.train(30)
    state = job.state
    assert (state["control"], state["step"], state["straggler"]) == ("uniform", 30, None)
    assert state["control_reason"] != "only the steps can be seen"


def test_a_blindness_from_a_later_release_is_uniform(rig):
    job = rig.start()
    job.blindness = "not-yet-invented"
    rig.train(10)
    assert job.state["control_reason"] == "only the steps can be seen"


def test_a_few_steps_with_no_marks_change_nothing(rig):
    job = rig.start(mode="gpu-red")
    rig.train(60)
    caps_w = rig.caps_w()
    job.blindness = Blindness.NO_PASSES.value
    rig.train(3)
    assert (job.state["control"], rig.caps_w()) == ("per-gpu", caps_w)


def test_caps_follow_the_kind_of_control_there_and_back(rig):
    job = rig.start(mode="gpu-realloc", budget_w=2200)
    rig.train(60)
    assert rig.caps_w()[0] < rig.caps_w()[3] - 50
    job.blindness = Blindness.PROBE_ERROR.value
    rig.train(30)
    assert (job.state["control"], rig.caps_w()) == ("uniform", [550] * 4)
    job.blindness = None
    rig.train(60)
    assert job.state["control"] == "per-gpu"
    assert rig.caps_w()[0] < rig.caps_w()[3] - 50
    assert max(rig.totals_w) <= 2200


def test_a_job_with_no_steps_keeps_its_budget_and_has_its_energy_on_record(rig, tmp_path):
    job = rig.start(mode="gpu-red", budget_w=2200)
    rig.beat(200)
    assert (job.state["control"], rig.caps_w()) == ("budget-only", [550] * 4)
    assert [gpu["power_w"] for gpu in job.state["gpus"]] == [540] * 4
    record = record_of(job, tmp_path)
    summary = summarise(record)
    assert summary["energy_kwh"] * 3.6e6 == pytest.approx(4 * 540 * 100, rel=0.1)
    assert "budget-only" in page.render(record)
    assert rig.caps_w() == [650] * 4


def test_a_long_evaluation_leaves_the_kind_of_control_and_the_caps(rig):
    job = rig.start(mode="gpu-red")
    rig.train(80)
    caps_w = rig.caps_w()
    rig.beat(300)
    assert (job.state["control"], rig.caps_w()) == ("per-gpu", caps_w)
    assert "its steps have stopped" in job.state["warnings"][0]
    rig.train(2)
    assert job.state["warnings"] == []


def test_a_rank_that_is_first_heard_after_another_has_ended_is_on_record(rig, tmp_path):
    job = RigJob(rig, "job", [0, 1], {})
    rig.jobs.append(job)
    job.attempts = 1
    job.post(0, ended=True)
    job.post(1)
    rig.beat(3)
    assert len(record_of(job, tmp_path).points[-1].cap_w) == 2


def test_a_driver_of_format_1_is_sent_only_samples_that_have_a_step(rig, tmp_path):
    job = RigJob(rig, "job", [0, 1], {})
    job.word.record_format = 1
    rig.jobs.append(job)
    job.begin()
    rig.train(40)
    assert {point.step_s is None for point in record_of(job, tmp_path).points} == {False}


def test_an_observed_uniform_job_is_told_what_a_common_cap_would_save(rig, tmp_path):
    job = start_blind(rig, max_slowdown=0.1)
    rig.train(40)
    gains = job.state["diagnosis"]["gains"]
    assert gains["gpu-red"] == gains["common_cap"]
    assert max(gains["common_cap"]) < -0.05
    assert gains["gpu-realloc"] == 0
    verdict = summarise(record_of(job, tmp_path))["verdict"]
    assert verdict.startswith("Observed ")
    assert "At a max_slowdown of 10%, gpu-red may save" in verdict


def test_an_observed_job_with_a_straggler_is_told_the_common_caps_share(rig):
    job = rig.start(max_slowdown=0.1)
    rig.train(40)
    gains = job.state["diagnosis"]["gains"]
    assert max(gains["gpu-red"]) < max(gains["common_cap"]) < 0 < gains["gpu-realloc"]
