"""Jobs with stages and groups, from their ranks' reports to their caps."""

import dataclasses
import math

import pytest

from raypower.protocol.blindness import Blindness
from raypower.report import page
from raypower.report.summary import summarise
from tests.coordinator.test_kinds import record_of
from tests.rig import Rig
from tests.shapes import Shape

PIPELINE = Shape(loads=(1.0, 1.3), tensor=2)


@pytest.fixture
def rig():
    return Rig()


def start(rig, shape=PIPELINE, **settings):
    job = rig.start(**settings)
    job.shape = shape
    return job


class Damaged:
    """A pipeline whose second rank's step is changed by `damage`."""

    def __init__(self, damage):
        self.damage = damage

    def steps(self, *given):
        steps = PIPELINE.steps(*given)
        self.damage(steps[1])
        return steps


def with_work(**changes):
    def damage(step):
        step.work = dataclasses.replace(step.work, **changes)

    return Damaged(damage)


def lose_the_probe(step):
    step.work = None
    step.blindness = Blindness.PROBE_ERROR.value


def test_the_state_has_each_gpus_place_and_tells_the_heavy_stage_from_its_slow_gpu(rig):
    job = start(rig)
    rig.train(20)
    state = job.state
    assert (state["control"], state["warnings"]) == ("per-gpu", [])
    assert [gpu["stage"] for gpu in state["gpus"]] == [0, 0, 1, 1]
    assert [gpu["group"] for gpu in state["gpus"]] == ["0.0", "0.0", "1.0", "1.0"]
    assert [gpu["busy_s"] for gpu in state["gpus"]] == pytest.approx([1, 1, 1.365, 1.43])
    assert (state["straggler"], state["diagnosis"]["heavy_stage"]) == (3, 1)


def test_a_data_parallel_job_has_no_stages(rig):
    job = rig.start()
    rig.train(20)
    assert {(g["stage"], g["group"], g["busy_s"]) for g in job.state["gpus"]} == {(None,) * 3}
    assert job.state["diagnosis"]["heavy_stage"] is None


def test_gpu_red_cuts_the_light_stage_within_the_slowdown_and_gives_it_back(rig):
    job = start(rig, mode="gpu-red", max_slowdown=0.01)
    rig.train(1)
    before_s = job.state["step_s"]
    rig.train(200)
    assert max(rig.caps_w()[:2]) < 550 < min(rig.caps_w()[2:])
    assert job.state["step_s"] < 1.012 * before_s
    assert job.state["straggler"] not in (0, 1)
    assert job.state["diagnosis"]["heavy_stage"] != 0
    job.end()
    assert rig.caps_w() == [650] * 4


def test_under_a_budget_watts_move_to_the_heavy_stage(rig):
    job = start(rig, mode="gpu-realloc", budget_w=2200)
    rig.train(1)
    before_s = job.state["step_s"]
    rig.train(150)
    assert max(rig.caps_w()[:2]) < 550 < min(rig.caps_w()[2:])
    assert job.state["step_s"] < 0.96 * before_s
    assert max(rig.totals_w) <= 2200


def test_groups_with_hidden_collectives_get_one_cap_each_and_no_rank_is_named(rig):
    job = start(
        rig, Shape(tensor=2, microbatches=1, is_hidden=True), mode="gpu-red", warmup_steps=20
    )
    rig.train(15)
    assert (job.state["control"], job.state["straggler"]) == ("per-group", None)
    assert "for a cap for each GPU" in job.state["control_reason"]
    assert job.state["diagnosis"]["summary"].startswith("Group 0.1 (ranks 2, 3) is slow.")
    rig.train(150)
    caps_w = rig.caps_w()
    assert caps_w[0] == caps_w[1] < caps_w[2] - 50
    assert caps_w[2] == caps_w[3]


def test_one_group_with_hidden_collectives_is_uniform(rig):
    job = start(rig, Shape(tensor=4, is_hidden=True))
    rig.train(10)
    assert job.state["control"] == "uniform"


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (with_work(group_s=math.nan), "does not fit together"),
        (with_work(leaders=(99,)), "does not fit together"),
        (with_work(stage=1), "does not fit together"),
        (Damaged(lose_the_probe), "the probe met an error"),
    ],
)
def test_a_few_bad_steps_change_nothing_and_more_give_one_common_cap(rig, shape, reason):
    job = start(rig, mode="gpu-realloc", budget_w=2200)
    rig.train(80)
    caps_w = rig.caps_w()
    assert len(set(caps_w)) > 1
    job.shape = shape
    rig.train(3)
    assert (job.state["control"], rig.caps_w()) == ("per-gpu", caps_w)
    rig.train(10)
    assert (job.state["control"], rig.caps_w()) == ("uniform", [550] * 4)
    assert reason in job.state["control_reason"]
    assert {(gpu["stage"], gpu["busy_s"]) for gpu in job.state["gpus"]} == {(None, None)}


@pytest.mark.parametrize(
    "shape", [PIPELINE._replace(tensor=1), PIPELINE._replace(is_hidden=True), None]
)
def test_another_layout_or_signal_starts_again_from_the_baseline(rig, shape):
    job = start(rig, mode="gpu-realloc", budget_w=2200)
    rig.train(80)
    job.shape = shape
    rig.train(6)
    assert rig.caps_w() == [550] * 4
    rig.train(80)
    assert rig.caps_w()[0] < rig.caps_w()[3] - 50


def test_a_new_coordinator_goes_on_from_the_tuned_caps(rig):
    job = start(rig, mode="gpu-realloc", budget_w=2200)
    rig.train(150)
    caps_w = rig.caps_w()
    rig.restart_coordinator()
    for _ in range(30):
        rig.train(1)
        assert rig.caps_w() == pytest.approx(caps_w, abs=25)
    assert job.state["control"] == "per-gpu"


def test_a_change_of_mode_keeps_steering_by_busy_times(rig):
    job = start(rig, mode="gpu-realloc", max_slowdown=0.01)
    rig.train(20)
    rig.do.mode(job.spec.id, "gpu-red")
    rig.train(200)
    assert max(rig.caps_w()[:2]) < 550


def test_the_papers_policy_is_set_aside_with_a_warning(rig):
    job = start(rig, mode="gpu-red", policy="lit-silicon", max_slowdown=0.01)
    rig.train(200)
    assert max(rig.caps_w()[:2]) < 550
    [warning] = job.state["warnings"]
    assert "the lit-silicon policy is for data-parallel jobs" in warning


def test_cpu_slosh_lends_to_a_hybrid_job_and_takes_it_back_when_the_cpus_are_busy(tmp_path):
    rig = Rig(sysfs=tmp_path)
    found_w = rig.cpus_w()
    job = start(rig, mode="cpu-slosh", budget_w=2200)
    rig.train(80)
    assert sum(rig.caps_w()) > 2200
    assert max(rig.totals_w) <= 2200 + sum(found_w)
    rig.cpu_use = 0.9
    rig.train(10)
    assert sum(rig.caps_w()) <= 2200
    assert rig.cpus_w() == found_w
    assert job.state["control"] == "per-gpu"


def test_the_record_keeps_the_stages_also_after_the_signal_is_lost(rig, tmp_path):
    job = start(rig, mode="gpu-red", warmup_steps=30)
    rig.train(100)
    job.shape = Damaged(lose_the_probe)
    rig.train(30)
    record = record_of(job, tmp_path)
    assert [gpu.stage for gpu in record.gpus] == [0, 0, 1, 1]
    assert summarise(record)["diagnosis"]["heavy_stage"] == 1
    text = page.render(record)
    assert "Stages and groups" in text
    assert "Move layers" in text
