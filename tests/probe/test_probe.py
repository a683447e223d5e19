import copy
import io
import math
import pickle
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import raypower
from raypower.probe.probe import Probe

pytestmark = pytest.mark.usefixtures("group")


@contextmanager
def probed(give_up=pytest.fail):
    steps = []
    with Probe(steps.append, give_up, torch.device("cpu")) as probe:
        yield steps, probe


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))


def train(model, steps, passes=1, skipped=(), between=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        for _ in range(passes):
            (loss := model(torch.ones(2, 4)).sum()).backward()
        if step not in skipped:
            optimizer.step()
        optimizer.zero_grad()
        between(step)
    return loss.item()


def numbers(steps):
    return [step.number for step in steps]


@pytest.mark.parametrize("passes", [1, 3])
def test_each_optimizer_step_is_one_step_with_its_marks_in_order(passes):
    with probed() as (steps, _):
        train(DistributedDataParallel(network()), 6, passes)
    assert numbers(steps) == [3, 4, 5, 6]
    for step in steps:
        assert len(step.marks_s) == 14
        assert 0 < step.marks_s[0] < step.marks_s[1] < min(step.marks_s[2:])
        assert max(step.marks_s) <= step.step_s
        assert not any(map(math.isnan, step.phases_s))


def test_a_step_that_a_gradient_scaler_skips_is_a_step_like_any_other():
    with probed() as (steps, _):
        train(DistributedDataParallel(network()), 10, passes=2, skipped=(5, 6))
    assert numbers(steps) == list(range(3, 11))


def test_a_step_after_an_evaluation_or_a_checkpoint_is_left_out():
    model = DistributedDataParallel(network())

    def between(step):
        if step == 4:
            with torch.no_grad():
                model(torch.ones(2, 4))
        if step == 7:
            torch.save(model.state_dict(), io.BytesIO())

    with probed() as (steps, _):
        train(model, 10, between=between)
    assert numbers(steps) == [3, 4, 5, 7, 8, 10]


def test_the_model_still_pickles_and_copies_and_its_copies_are_not_watched():
    with probed() as (steps, _):
        train(model := DistributedDataParallel(network()), 4)
        pickled = pickle.dumps(model)
        for twin in (copy.deepcopy(model), pickle.loads(pickled)):
            train(twin, 4)
    assert numbers(steps) == [3, 4]
    assert b"raypower.train" not in pickled


def compiled(how, backend):
    model, options = network(), {"backend": backend}
    if how == "in ddp":
        return DistributedDataParallel(torch.compile(model, fullgraph=True, **options))
    if how == "around ddp":
        return torch.compile(DistributedDataParallel(model), **options)
    for index in range(20):
        if how == "layers in place":
            model[index].compile(**options)
        elif how == "layers":
            model[index] = torch.compile(model[index], fullgraph=True, **options)
        fully_shard(model[index])
    fully_shard(model)
    return torch.compile(model, **options) if how == "around fsdp" else model


@pytest.mark.parametrize(
    "how", ["in ddp", "around ddp", "layers", "layers in place", "around fsdp"]
)
def test_under_compile_it_adds_no_graph_and_changes_no_result(how):
    def outcome():
        torch._dynamo.reset()
        model = compiled(how, counter := CompileCounter())
        loss = train(model, 5)
        with torch.no_grad():
            model.eval()(torch.ones(3, 4))
        return loss, counter.frame_count

    plain = outcome()
    with probed() as (steps, _):
        assert outcome() == plain
    assert numbers(steps) == [3, 4, 5]
    assert not any(map(math.isnan, steps[-1].marks_s))


def test_it_goes_on_after_a_backward_pass_that_raised():
    model = network()

    def fail_once(step):
        if step == 4:
            inputs = torch.ones(2, 4, requires_grad=True)
            inputs.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model(inputs).sum().backward()

    with probed() as (steps, probe):
        probe.watch(model)
        train(model, 9, between=fail_once)
    assert numbers(steps) == [2, 3, 4, 5, 7, 8, 9]


def test_it_moves_on_to_the_next_model_that_is_trained():
    with probed() as (steps, _):
        train(first := DistributedDataParallel(network()), 4)
        train(DistributedDataParallel(network()), 35)
    assert (len(steps) > 10, len(first._forward_pre_hooks)) == (True, 0)


def test_a_model_that_it_cannot_find_is_reported_and_watch_mends_that():
    problems = []
    with probed(problems.append):
        train(network(), 5)
    assert "call raypower.watch(model)" in problems[0]
    with probed() as (steps, probe):
        probe.watch(model := network())
        train(model, 5)
    assert numbers(steps) == [2, 3, 4, 5]


def test_mark_and_step_serve_a_loop_with_no_torch_in_it():
    with probed() as (steps, probe):
        for _ in range(4):
            for _ in range(3):
                probe.mark()
            probe.step()
    assert [(step.number, len(step.marks_s)) for step in steps] == [(2, 3), (3, 3), (4, 3)]


def test_outside_a_job_watch_mark_and_step_do_nothing():
    raypower.watch(model := network())
    assert (raypower.mark(), raypower.step(), len(model._forward_pre_hooks)) == (None, None, 0)


def test_an_error_in_the_probe_stops_only_the_probe():
    problems = []
    with Probe(lambda step: 1 / 0, problems.append, torch.device("cpu")):
        train(DistributedDataParallel(network()), 6)
    assert problems == ["the probe failed: ZeroDivisionError: division by zero"]
