"""Each kind of hybrid job really runs, on four gloo ranks."""

import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from raypower.control import Sample
from raypower.measure.diagnosis import diagnose
from raypower.measure.hybrid_step import join
from raypower.measure.lateness import MeasuredStep
from raypower.measure.window import StepWindow
from raypower.protocol.blindness import Blindness
from tests.builders import eventually
from tests.probe.hybrid_stacks import (
    EVALUATED_AFTER,
    FIRST_STEPS,
    HEAVY,
    IN_GROUPS,
    JOBS,
    MICROBATCHES,
    PIPELINES,
    SLOW_RANK,
    SLOWNESS,
    STEPS,
    has_split_stages,
    layer_s_of,
    phase_of,
)
from tests.probe.training import BACKWARD
from tests.service import running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RANKS = range(4)


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """Runs the jobs that the selected tests need."""
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    wanted = {call.params.get("hybrid") for call in calls if call}
    jobs = [job for job in JOBS if job in wanted]
    folder = tmp_path_factory.mktemp("hybrid")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # Each compilation must really trace and lower the layers. Only built kernels are reused.
    env |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}

    def rank(number):
        command = (sys.executable, "-m", "tests.probe.hybrid_stacks", number, folder, *jobs)
        return running(*command, env=env, cwd=Path(__file__).parents[2])

    with ExitStack() as stack:
        processes = [stack.enter_context(rank(number)) for number in RANKS]
        # If one fails, the others would wait for it.
        eventually(lambda: any(one.poll() is not None for one in processes), timeout_s=1700)
        assert not any(one.poll() for one in processes)
        assert [one.wait() for one in processes] == [0] * len(RANKS)
    return [pickle.loads((folder / str(number)).read_bytes()) for number in RANKS]


def joined_steps(ranks, job, phase):
    steps = [[one for one in seen[job].steps if phase_of(one.number) == phase] for seen in ranks]
    for parts in zip(*steps, strict=True):
        assert len({part.number for part in parts}) == 1
        yield parts[0], join([part.work for part in parts])


def diagnosis(ranks, job, phase):
    window = StepWindow()
    for timing, joined in joined_steps(ranks, job, phase):
        sample = Sample(
            step=timing.number,
            step_s=timing.step_s,
            cap_w=[1] * len(RANKS),
            busy_s=joined.busy_s,
            microbatches=joined.microbatches,
        )
        window.add(MeasuredStep(sample, joined.layout))
    found = diagnose(window.summary())
    return [one["rank"] for one in found["stragglers"]], found["heavy_stage"]


def busy_s(ranks, job, phase):
    return np.median([joined.busy_s for _, joined in joined_steps(ranks, job, phase)], axis=0)


@pytest.mark.parametrize("hybrid", JOBS)
def test_a_slow_rank_is_named_even_in_the_lighter_stage(ranks, hybrid):
    stragglers, _ = diagnosis(ranks, hybrid, "slow")
    assert stragglers == [SLOW_RANK]


@pytest.mark.parametrize("hybrid", JOBS)
def test_with_no_rank_slow_only_a_heavy_stage_is_named(ranks, hybrid):
    assert diagnosis(ranks, hybrid, "healthy") == ([], 1 if hybrid in PIPELINES else None)


@pytest.mark.parametrize("hybrid", JOBS)
def test_the_slow_ranks_peers_do_not_count_their_waits_for_it(ranks, hybrid):
    growth = busy_s(ranks, hybrid, "slow") / busy_s(ranks, hybrid, "healthy") - 1
    assert growth[:2] == pytest.approx([0, SLOWNESS], abs=SLOWNESS / 3)
    assert max(growth[2:]) < SLOWNESS * 2 / 3


@pytest.mark.parametrize("hybrid", PIPELINES)
def test_a_stages_busy_time_is_that_of_all_its_microbatches(ranks, hybrid):
    light_s = MICROBATCHES * layer_s_of(hybrid) * (1 + BACKWARD)
    expected_s = [light_s, light_s, HEAVY * light_s, HEAVY * light_s]
    assert busy_s(ranks, hybrid, "healthy") == pytest.approx(expected_s, rel=0.15)


@pytest.mark.parametrize("hybrid", JOBS)
def test_the_layout_is_found_whatever_the_meshes_are_called(ranks, hybrid):
    has_groups = hybrid in IN_GROUPS or has_split_stages(hybrid)
    for _, joined in joined_steps(ranks, hybrid, "slow"):
        assert joined.has_own_times
        assert joined.layout.group.tolist() == ([0, 0, 1, 1] if has_groups else [0, 1, 2, 3])
        assert joined.layout.stage.tolist() == ([0, 0, 1, 1] if hybrid in PIPELINES else [0] * 4)
        assert joined.microbatches == (MICROBATCHES if hybrid in PIPELINES else 1)


@pytest.mark.parametrize("hybrid", JOBS)
def test_every_step_has_work_and_a_reason_for_an_older_coordinator(ranks, hybrid):
    reason = Blindness.PIPELINE if hybrid in PIPELINES else Blindness.GROUPS
    for seen in ranks:
        steps = [step for step in seen[hybrid].steps if phase_of(step.number)]
        assert steps[0].number <= FIRST_STEPS + 1
        assert steps[-1].number == STEPS
        assert {(step.marks_s, step.blindness, bool(step.work)) for step in steps} == {
            ((), reason, True)
        }


@pytest.mark.parametrize("hybrid", JOBS)
def test_all_ranks_agree_on_the_steps_time(ranks, hybrid):
    steps_s = [np.median([step.step_s for step in seen[hybrid].steps[-10:]]) for seen in ranks]
    assert steps_s == pytest.approx([steps_s[0]] * len(RANKS), rel=0.1)


@pytest.mark.parametrize("hybrid", ["tensor and fsdp", "1f1b and fsdp"])
def test_the_step_that_holds_an_evaluation_is_left_out(ranks, hybrid):
    for seen in ranks:
        missing = set(range(5, STEPS + 1)) - {step.number for step in seen[hybrid].steps}
        assert missing == {EVALUATED_AFTER + 1}


@pytest.mark.parametrize("hybrid", JOBS)
def test_the_weights_are_the_same_to_the_last_bit_and_so_are_the_graphs(ranks, hybrid):
    for seen in ranks:
        assert seen[hybrid].probed == seen[hybrid].plain
        graphs, _ = seen[hybrid].probed.graphs
        assert bool(graphs) == ("compiled" in hybrid or "inductor" in hybrid)
