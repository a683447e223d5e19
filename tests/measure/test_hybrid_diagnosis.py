from dataclasses import replace

import numpy as np
import pytest

from raypower.measure.diagnosis import diagnose
from raypower.measure.lateness import MeasuredStep
from raypower.measure.layout import Layout
from raypower.measure.sample import Sample
from raypower.measure.window import StepWindow


def steps(
    loads,
    *,
    tensor=2,
    replicas=2,
    slow=None,
    more_work=None,
    caps_w=None,
    clocks=True,
    pooled=False,
    microbatches=32,
    jitter=0.005,
    seed=0,
    count=30,
):
    """`slow`, `more_work` and `caps_w` are by rank. A slow GPU has a lower clock."""
    rng = np.random.default_rng(seed)
    ranks = range(len(loads) * tensor * replicas)
    stages = [rank // (tensor * replicas) for rank in ranks]
    layout = Layout(
        stages if len(loads) > 1 else [None] * len(ranks),
        [f"{stages[rank]}.{rank // tensor % replicas}" for rank in ranks],
    )
    pace = np.array([1 + (slow or {}).get(rank, 0) for rank in ranks])
    work = np.array([loads[stages[rank]] + (more_work or {}).get(rank, 0) for rank in ranks])
    for step in range(count):
        busy_s = work * pace * (1 + jitter * rng.standard_normal(len(ranks)))
        sample = Sample(
            step=step,
            step_s=1.2 * busy_s.max(),
            cap_w=[(caps_w or {}).get(rank, 700) for rank in ranks],
            clock_mhz=1800 / pace ** (1 / 0.85) if clocks else None,
            busy_s=layout.group_maxima(busy_s)[layout.group] if pooled else busy_s,
            microbatches=microbatches,
        )
        yield MeasuredStep(sample, layout)


def diagnosed(*given, nominal_mhz=None):
    window = StepWindow()
    for some in given:
        for step in some:
            window.add(step)
    return diagnose(window.summary(), nominal_mhz, max_slowdown=0.005)


def named(found):
    return [straggler["rank"] for straggler in found["stragglers"]], found["heavy_stage"]


@pytest.mark.parametrize("clocks", [True, False])
@pytest.mark.parametrize(("tensor", "replicas"), [(2, 1), (1, 2), (4, 4)])
class TestWithPeers:
    def test_a_slow_gpu_does_not_make_its_stage_look_heavy(self, tensor, replicas, clocks):
        job = steps([1, 1], tensor=tensor, replicas=replicas, clocks=clocks, slow={1: 0.15})
        assert named(diagnosed(job)) == ([1], None)

    def test_a_slow_gpu_is_named_in_a_lighter_stage(self, tensor, replicas, clocks):
        job = steps([1, 1.3], tensor=tensor, replicas=replicas, clocks=clocks, slow={1: 0.05})
        found = diagnosed(job)
        assert named(found) == ([1], 1)
        assert "costs the step little" in found["summary"]

    def test_a_heavy_stage_is_named_with_its_excess_and_the_advice(self, tensor, replicas, clocks):
        found = diagnosed(steps([1, 1, 1.2, 1], tensor=tensor, replicas=replicas, clocks=clocks))
        assert named(found) == ([], 2)
        assert "20% more work than the others. Move layers" in found["summary"]

    def test_noise_names_nothing(self, tensor, replicas, clocks):
        for seed in range(30):
            job = steps(
                [1, 1], tensor=tensor, replicas=replicas, clocks=clocks, jitter=0.05, seed=seed
            )
            assert named(diagnosed(job)) == ([], None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"slow": {2: 0.08}}, "power"),
        ({"more_work": {2: 0.08}}, "work"),
        ({"slow": {2: 0.08}, "clocks": False}, "unknown"),
    ],
)
def test_a_job_with_no_pipeline_has_its_slow_gpu_named_with_a_cause(fault, cause):
    [straggler] = diagnosed(steps([1], **fault))["stragglers"]
    assert (straggler["rank"], straggler["cause"]) == (2, cause)
    assert straggler["evidence"][0].startswith("in group 0.1, busy for")


def test_with_one_gpu_in_a_stage_clocks_tell_a_slow_gpu_from_a_heavy_stage():
    lone = {"tensor": 1, "replicas": 1}
    assert named(diagnosed(steps([1, 1, 1], slow={1: 0.15}, **lone))) == ([1], None)
    assert named(diagnosed(steps([1, 1.15, 1], **lone))) == ([], 1)
    assert named(diagnosed(steps([1, 1.3], slow={0: 0.1}, **lone))) == ([0], 1)


@pytest.mark.parametrize(
    ("job", "nominal_mhz"),
    [
        ({"tensor": 1, "clocks": False}, None),
        ({"tensor": 2, "clocks": False, "pooled": True}, None),
        ({"tensor": 1}, [1980, 1410]),
    ],
)
def test_with_no_peers_and_no_like_clocks_the_two_are_not_told_apart(job, nominal_mhz):
    found = diagnosed(steps([1, 1.15], replicas=1, **job), nominal_mhz=nominal_mhz)
    assert named(found) == ([], None)
    assert "cannot be told from a slow GPU" in found["summary"]


def test_a_stage_whose_clocks_are_all_low_is_slow_and_not_heavy():
    job = steps([1, 1, 1], replicas=1, slow={2: 0.2, 3: 0.2})
    assert named(diagnosed(job)) == ([2, 3], None)


def test_the_slightly_lower_clock_of_a_stage_that_never_waits_is_no_fault():
    job = steps([1, 1.5], tensor=1, replicas=1, slow={1: 0.05})
    assert named(diagnosed(job)) == ([], 1)


def test_a_group_that_is_timed_as_a_whole_is_named_and_no_rank():
    found = diagnosed(steps([1, 1], slow={6: 0.1}, pooled=True))
    assert named(found) == ([], None)
    assert found["summary"].startswith("Group 1.1 (ranks 6, 7) is slow.")


def test_the_slow_gpu_that_the_step_waits_for_comes_first():
    assert named(diagnosed(steps([1, 1.3], slow={0: 0.08, 5: 0.06}))) == ([5, 0], 1)


def test_two_heavy_stages_are_uneven_and_neither_is_named():
    found = diagnosed(steps([1.2, 1, 1, 1.2]))
    assert named(found) == ([], None)
    assert "The stages are uneven" in found["summary"]


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("slowed", [0.1, 0.2, 0.3])
@pytest.mark.parametrize("clocks", [True, False])
def test_a_light_stage_that_caps_have_slowed_is_neither_slow_nor_heavy(tensor, slowed, clocks):
    light = range(tensor)
    shape = {"tensor": tensor, "replicas": 1, "clocks": clocks}
    capped = {"slow": dict.fromkeys(light, slowed), "caps_w": dict.fromkeys(light, 400)}
    found = diagnosed(steps([1, 1.2], **shape, **capped))
    assert named(found)[0] == []
    assert found["heavy_stage"] == 1 if clocks else found["heavy_stage"] != 0
    assert found["gains"] is None

    just_put_back = diagnosed(steps([1, 1.2], **shape, **capped), steps([1, 1.2], **shape, count=9))
    assert named(just_put_back)[0] == []
    assert just_put_back["heavy_stage"] != 0


def test_a_gpu_with_a_lower_cap_is_named_only_if_it_holds_the_job_back():
    capped = {"slow": {0: 0.1}, "caps_w": {0: 450}}
    assert named(diagnosed(steps([1, 1.3], **capped)))[0] == []
    assert named(diagnosed(steps([1, 1], **capped)))[0] == [0]


def test_few_microbatches_leave_little_to_gain():
    few = diagnosed(steps([1, 1, 1, 1.2], microbatches=4, jitter=0.001))["gains"]
    many = diagnosed(steps([1, 1, 1, 1.2], microbatches=128, jitter=0.001))["gains"]
    assert -0.05 < few["gpu-red"][0] < 0
    assert many["gpu-red"][0] < -0.15
    assert 0 < few["gpu-realloc"] < many["gpu-realloc"] < 0.07


def test_noise_between_peers_is_no_slack_to_gain_from():
    calm, noisy = (
        diagnosed(steps([1, 1.5], tensor=8, microbatches=4, jitter=jitter))["gains"]["gpu-red"]
        for jitter in (0.0001, 0.1)
    )
    assert noisy == pytest.approx(calm, abs=0.005)


def test_a_new_layout_starts_a_new_window():
    assert diagnosed(steps([1, 1]), steps([1], replicas=4, count=5)) is None


def test_a_step_with_an_impossible_busy_time_is_passed_over():
    damaged = steps([1, 1.2], more_work={0: np.nan}, count=20)
    assert named(diagnosed(steps([1, 1.2]), damaged)) == ([], 1)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("slow", "expected"), [({}, []), ({1: 0.1}, [1])])
def test_noise_that_a_whole_group_shares_does_not_hide_its_slow_gpu(slow, expected, seed):
    rng = np.random.default_rng(seed)

    def shaken(step):
        busy_s = step.busy_s * np.repeat(np.exp(0.2 * rng.standard_normal(2)), 2)
        return MeasuredStep(replace(step.sample, busy_s=busy_s), step.layout)

    found = diagnosed(map(shaken, steps([1, 1], replicas=1, slow=slow, seed=seed)))
    assert named(found)[0] == expected
