import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raypower.train.probe import Probe


@pytest.fixture(autouse=True, scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def network():
    return DistributedDataParallel(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))))


def train(model, steps):
    for _ in range(steps):
        model(torch.ones(2, 4)).sum().backward()


def test_each_step_has_16_marks_in_order_within_it():
    steps = []
    with Probe(steps.append, pytest.fail):
        train(network(), 4)
    assert [step.number for step in steps] == [1, 2, 3]
    for step in steps:
        assert len(step.marks_s) == 16
        assert 0 < step.marks_s[0] == min(step.marks_s)
        assert not any(map(math.isnan, step.marks_s))
        assert max(step.marks_s) <= step.step_s


def test_accumulation_and_evaluation_make_no_steps():
    steps = []
    with Probe(steps.append, pytest.fail):
        model = network()
        for _ in range(3):
            with model.no_sync():
                train(model, 2)
            train(model, 1)
            with torch.no_grad():
                model(torch.ones(2, 4))
    assert len(steps) == 2


def test_the_model_still_pickles_and_copies_and_its_copies_are_not_watched():
    steps = []
    with Probe(steps.append, pytest.fail):
        model = network()
        train(model, 2)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            train(twin, 2)
    assert len(steps) == 1


def test_an_error_in_the_probe_stops_only_the_probe():
    problems = []
    with Probe(lambda step: 1 / 0, problems.append):
        train(network(), 4)
    assert problems == ["the probe failed: ZeroDivisionError: division by zero"]
