"""Each training stack really runs, on two gloo ranks."""

import os
import pickle
import sys
from pathlib import Path

import pytest

from raypower.cluster.samples import marks_of
from raypower.control import Sample
from raypower.control.diagnosis import diagnose
from raypower.control.recent import Recent
from tests.service import running

pytestmark = pytest.mark.slow

SLOW_DEVICE = (
    *("ddp", "fsdp1", "fsdp2", "accumulation", "reentrant checkpoints", "fsdp2 checkpoints"),
    *("two optimizers", "gradient scaler", "compiled layers", "compiled ddp", "compiled fsdp2"),
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("stacks"), Path(__file__).with_name("stacks.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        running(sys.executable, script, 0, folder, env=env) as first,
        running(sys.executable, script, 1, folder, env=env) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(2)]


def stragglers(ranks, stack):
    recent = Recent()
    for parts in zip(*(seen[stack] for seen in ranks), strict=True):
        assert parts[0].number == parts[1].number
        marks_s, step_s = marks_of(parts), parts[0].step_s
        recent.add(Sample(step=parts[0].number, step_s=step_s, marks_s=marks_s, cap_w=[700, 700]))
    assert recent.picture().steps > 20
    # With no clock to read, a slow device's cause is "unknown".
    return [(one["rank"], one["cause"]) for one in diagnose(recent.picture())["stragglers"]]


@pytest.mark.parametrize("stack", SLOW_DEVICE)
def test_a_rank_that_is_5_percent_slower_is_named_whatever_the_clocks_say(ranks, stack):
    assert stragglers(ranks, stack) == [(1, "unknown")]


@pytest.mark.parametrize("stack", ["ddp loader", "fsdp2 loader"])
def test_a_slow_loader_is_told_from_a_slow_device(ranks, stack):
    assert stragglers(ranks, stack) == [(1, "host")]


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        ("tensor_parallel", "tensor parallelism"),
        ("context_parallel", "'cp' dimension"),
        ("pipeline_stage", "pipeline stages"),
    ],
)
def test_where_leads_would_mislead_it_says_so(ranks, stack, reason):
    assert reason in ranks[0][stack][0]
