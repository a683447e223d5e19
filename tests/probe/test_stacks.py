"""Each training stack really runs, on two gloo ranks."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from raypower.control import Sample
from raypower.measure.diagnosis import diagnose
from raypower.measure.lateness import MeasuredStep
from raypower.measure.window import StepWindow
from raypower.protocol.blindness import Blindness
from tests.builders import eventually
from tests.probe.stacks import BALANCED, FEW_STEPS, UNBALANCED
from tests.probe.training import PHASE_STEPS, phase_of
from tests.service import running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """Runs the stacks that the selected tests need."""
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    wanted = {call.params.get("stack") for call in calls if call}
    stacks = [stack for stack in BALANCED | UNBALANCED if stack in wanted]
    folder = tmp_path_factory.mktemp("stacks")

    def rank(number):
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
            "DS_ACCELERATOR": "cpu",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "RANK": str(number),
            "LOCAL_RANK": str(number),
            "MASTER_ADDR": "127.0.0.1",
        }
        command = (sys.executable, "-m", "tests.probe.stacks", number, folder, *stacks)
        return running(*command, env=env, cwd=Path(__file__).parents[2])

    with rank(0) as first, rank(1) as second:
        # If one fails, the other would wait for it.
        eventually(lambda: first.poll() is not None or second.poll() is not None, timeout_s=1700)
        assert not first.poll() and not second.poll()
        assert (first.wait(), second.wait()) == (0, 0)
    return [pickle.loads((folder / str(number)).read_bytes()) for number in range(2)]


def diagnosis(ranks, stack, phase):
    window = StepWindow()
    for parts in zip(*(seen[stack].steps for seen in ranks), strict=True):
        number = parts[0].number
        assert parts[1].number == number
        if phase_of(number) == phase:
            marks_s = np.array([part.marks_s for part in parts])
            window.add(
                MeasuredStep(
                    Sample(step=number, step_s=parts[0].step_s, marks_s=marks_s, cap_w=[1, 1])
                )
            )
    summary = window.summary()
    assert (summary.steps, summary.has_marks) == (PHASE_STEPS, True)
    return diagnose(summary)


def stragglers(found):
    return [(one["rank"], one["cause"]) for one in found["stragglers"]]


@pytest.mark.parametrize("stack", BALANCED)
@pytest.mark.parametrize("phase", ["5% slow", "30% slow"])
def test_a_slow_rank_is_named_and_its_host_is_not_blamed(ranks, stack, phase):
    # With no clock to read, a slow device's cause is "unknown".
    assert stragglers(diagnosis(ranks, stack, phase)) == [(1, "unknown")]


@pytest.mark.parametrize("stack", BALANCED)
def test_the_gain_rests_on_the_whole_gap_and_not_on_one_layers(ranks, stack):
    found = diagnosis(ranks, stack, "30% slow")
    # One GPU of two is ahead. Real compute, which is as quick on both, thins the gap a little.
    assert found["gains"]["gpu-realloc"] == pytest.approx(0.3 / 2, rel=0.45)


@pytest.mark.parametrize("stack", BALANCED)
def test_a_slow_loader_is_told_from_a_slow_device(ranks, stack):
    assert stragglers(diagnosis(ranks, stack, "loader")) == [(1, "host")]


@pytest.mark.parametrize("stack", BALANCED)
def test_with_no_rank_slow_none_is_named(ranks, stack):
    assert stragglers(diagnosis(ranks, stack, "healthy")) == []


@pytest.mark.parametrize("stack", BALANCED | UNBALANCED)
def test_the_loss_is_the_same_to_the_last_bit(ranks, stack):
    for seen in ranks:
        assert seen[stack].loss == seen[stack].plain_loss


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        ("no module", Blindness.NO_MODEL),
        ("own pipeline", Blindness.NO_REDUCTION),
        ("own tensor parallel", Blindness.GROUPS),
        ("replicas of a stage", Blindness.GROUPS),
        ("tensor parallel", Blindness.GROUPS),
        ("pipeline", Blindness.PIPELINE),
        ("context parallel", Blindness.GROUPS),
    ],
)
def test_where_marks_would_mislead_the_steps_have_none_and_say_why(ranks, stack, reason):
    for seen in ranks:
        steps = seen[stack].steps
        assert [step.number for step in steps[-6:]] == list(range(FEW_STEPS - 5, FEW_STEPS + 1))
        assert {(step.marks_s, step.blindness) for step in steps} == {((), reason)}
