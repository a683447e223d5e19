"""Megatron-Core's and DeepSpeed's hybrid jobs really run, on four gloo ranks."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from raypower.control import Sample
from raypower.measure.diagnosis import diagnose
from raypower.measure.hybrid_step import join
from raypower.measure.lateness import MeasuredStep
from raypower.measure.window import StepWindow
from raypower.protocol.blindness import Blindness
from tests.probe.engine_loads import (
    EVALUATED_STEP,
    MICROBATCHES,
    PHASE_STEPS,
    RANKS,
    SLOW_RANK,
    STAGE_S,
    STAGES,
    STEPS,
    phase_of,
)
from tests.probe.engines import BY_DATA, COMPARED_STEP, JOBS
from tests.probe.training import BACKWARD
from tests.service import running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

HIDDEN = "megatron tp2 dp2, hidden"
UNKNOWN = "megatron, unknown release"
HYBRID = [job for job in JOBS if job not in (BY_DATA, UNKNOWN)]
PIPELINES = [job for job in HYBRID if "pp2" in job]
BY_GPU = [job for job in JOBS if job not in (HIDDEN, UNKNOWN)]


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory):
    """Runs the jobs that the selected tests need."""
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    wanted = {call.params.get("engine_job") for call in calls if call}
    folder = tmp_path_factory.mktemp("engines")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
        "MASTER_ADDR": "127.0.0.1",
        # Megatron compiles its small fused functions, which takes minutes on four ranks.
        "TORCHDYNAMO_DISABLE": "1",
    }
    jobs = [job for job in JOBS if job in wanted]
    command = (sys.executable, "-m", "tests.probe.engines", folder, *jobs)
    with running(*command, env=env, cwd=Path(__file__).parents[2]) as launcher:
        assert launcher.wait() == 0
    return pickle.loads((folder / "seen").read_bytes())


def steps_in(runs, phase):
    """Each step of the phase, as every rank's timing of it."""
    steps = zip(*(rank.steps for rank in runs.probed), strict=True)
    steps = [timings for timings in steps if phase_of(timings[0].number) == phase]
    assert len(steps) == PHASE_STEPS
    assert all(len({timing.number for timing in timings}) == 1 for timings in steps)
    return steps


def joined(timings):
    return join([timing.work for timing in timings])


def measured(timings):
    first = timings[0]
    known = {"step": first.number, "step_s": first.step_s, "cap_w": [1] * RANKS}
    if first.marks_s:
        marks_s = np.array([timing.marks_s for timing in timings])
        return MeasuredStep(Sample(**known, marks_s=marks_s))
    step = joined(timings)
    sample = Sample(**known, busy_s=step.busy_s, microbatches=step.microbatches)
    return MeasuredStep(sample, step.layout)


def diagnosis(runs, phase):
    window = StepWindow()
    for timings in steps_in(runs, phase):
        window.add(measured(timings))
    return diagnose(window.summary())


def stragglers(runs, phase):
    return [one["rank"] for one in diagnosis(runs, phase)["stragglers"]]


@pytest.mark.parametrize("engine_job", HYBRID)
def test_the_stages_groups_and_microbatches_are_found(seen, engine_job):
    stages = [0, 0, 1, 1] if engine_job in PIPELINES else [0, 0, 0, 0]
    groups = [0, 1, 2, 3] if "pp2 dp2" in engine_job else [0, 0, 1, 1]
    for timings in steps_in(seen[engine_job], "healthy"):
        step = joined(timings)
        assert step.layout.stage.tolist() == stages
        assert step.layout.group.tolist() == groups
        assert step.microbatches == (MICROBATCHES if engine_job in PIPELINES else 1)
        assert step.has_own_times == (engine_job != HIDDEN)


@pytest.mark.parametrize("engine_job", BY_GPU)
def test_a_slow_rank_is_named_even_in_the_lighter_stage(seen, engine_job):
    assert stragglers(seen[engine_job], "slow") == [SLOW_RANK]


@pytest.mark.parametrize("engine_job", BY_GPU)
def test_with_no_rank_slow_none_is_named_whatever_its_experts_have_to_do(seen, engine_job):
    assert stragglers(seen[engine_job], "healthy") == []


@pytest.mark.parametrize("engine_job", PIPELINES)
def test_a_heavy_stage_is_named(seen, engine_job):
    assert diagnosis(seen[engine_job], "healthy")["heavy_stage"] == 1


@pytest.mark.parametrize("engine_job", [job for job in PIPELINES if "dp2" in job])
def test_busy_time_covers_every_chunk_of_the_step_and_no_wait_for_a_stage(seen, engine_job):
    steps = steps_in(seen[engine_job], "healthy")
    busy_s = np.median([joined(timings).busy_s for timings in steps], axis=0)
    slept_s = MICROBATCHES * STAGE_S * (1 + BACKWARD) * np.repeat(STAGES, 2)
    assert busy_s == pytest.approx(slept_s, rel=0.1)


@pytest.mark.parametrize("engine_job", [HIDDEN])
def test_where_layers_may_wait_unseen_the_group_is_named_and_no_rank(seen, engine_job):
    found = diagnosis(seen[engine_job], "slow")
    assert found["stragglers"] == []
    assert "Group 0.0 (ranks 0, 1) is slow" in found["summary"]


@pytest.mark.parametrize("engine_job", [*HYBRID, BY_DATA])
def test_only_the_step_with_an_evaluation_is_left_out(seen, engine_job):
    expected = list(range(EVALUATED_STEP - 1, STEPS + 1))
    expected.remove(EVALUATED_STEP)
    for rank in seen[engine_job].probed:
        assert [step.number for step in rank.steps][-len(expected) :] == expected


@pytest.mark.parametrize("engine_job", JOBS)
def test_the_parameters_are_the_same_to_the_last_bit_and_no_collective_is_added(seen, engine_job):
    runs = seen[engine_job]
    for plain, probed in zip(runs.plain, runs.probed, strict=True):
        assert probed.steps[0].number < COMPARED_STEP
        assert probed.bits == plain.bits
        assert probed.collectives == plain.collectives > 0


@pytest.mark.parametrize("engine_job", [*HYBRID, BY_DATA])
def test_whatever_was_wrapped_is_unwrapped(seen, engine_job):
    for rank in seen[engine_job].probed:
        assert rank.left_wrapped == set()
        if engine_job in PIPELINES:
            assert rank.wrapped & {"backward_step", "_exec_schedule"}


@pytest.mark.parametrize("engine_job", [UNKNOWN])
def test_an_unknown_release_leaves_the_job_its_step_times(seen, engine_job):
    for rank in seen[engine_job].probed:
        # The step in which the probe failed is not counted.
        assert rank.steps[-1].number == STEPS - 1
        assert {(step.work, step.blindness) for step in rank.steps} == {
            (None, Blindness.PROBE_ERROR)
        }
        assert rank.left_wrapped == set()
