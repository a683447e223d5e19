"""What a hybrid job gets when the probe cannot see all of it, and what the probe leaves behind."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import _PipelineStageBase
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from raypower.probe.adapters import torch_pipeline
from raypower.probe.hybrid import functional, gaps
from raypower.probe.probe import Probe
from raypower.protocol.blindness import Blindness
from tests.probe.fake_hybrid import (
    CPU,
    FORWARD_S,
    GROUP_WAIT_S,
    last_stage,
    network,
    train,
    whole,
    works,
)

pytestmark = pytest.mark.usefixtures("hybrid_rank")

JOBS = {"whole": whole, "stage": lambda model: last_stage(model, 8)}


def broken(*_, **__):
    raise ValueError("a bug")


def wrappable():
    """What the probe may replace in a hybrid job."""
    owners = (
        dist,
        dist.ProcessGroup,
        dist.Work,
        FSDPParamGroup,
        _PipelineSchedule,
        _PipelineStageBase,
        pipelining.Schedule1F1B,
        torch.cuda.CUDAGraph,
    )
    found = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    operators = [*functional.waits(), *(one.owner for one in functional.collectives())]
    return found | {(id(owner), functional.CALL): owner._op for owner in operators}


def replaced(found):
    return {key[1] for key, value in wrappable().items() if value is not found.get(key, value)}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("last_step", [1, 2, 6])
def test_closing_undoes_every_wrapper_even_in_the_middle_of_a_pass(job, last_step):
    model = network(2, is_sharded=True)
    passes = JOBS[job](model)
    found = wrappable()
    inside = set()

    def stop(*_):
        inside.update(replaced(found))
        if len(steps) == last_step:
            raise KeyboardInterrupt

    steps = []
    hook = model[0].register_forward_hook(stop)
    with pytest.raises(KeyboardInterrupt):
        train(model, passes, between=steps.append)
    hook.remove()
    assert inside >= {"wait", functional.CALL, "pre_forward"}
    assert replaced(found) == set()


@pytest.mark.parametrize(("job", "kept"), [("whole", set()), ("stage", {"_step_microbatches"})])
def test_the_wrappers_are_off_once_a_steps_samples_are_taken(job, kept):
    model = network(16, is_sharded=True)
    passes = JOBS[job](model)
    found = wrappable()
    latest = []
    model[-1].register_forward_hook(lambda *_: latest.append(replaced(found)))
    assert all(works(train(model, passes, steps=7)))
    assert latest[-1] == kept


def test_a_data_parallel_job_keeps_its_marks_and_no_operator_stays_wrapped():
    model = nn.Sequential(nn.Linear(4, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    found = wrappable()
    latest = []
    steps = train(model, whole(model), between=lambda _: latest.append(replaced(found)))
    assert {(step.blindness, step.work, bool(step.marks_s)) for step in steps} == {
        (None, None, True)
    }
    assert functional.CALL not in latest[3]


@pytest.mark.parametrize("job", JOBS)
def test_a_wrapper_that_someone_adds_between_steps_is_kept_and_called(job, monkeypatch):
    model = network(2)
    packet = torch.ops._c10d_functional.all_reduce
    original = packet._op
    calls = []

    def theirs(*args):
        calls.append(args)
        return original(*args)

    def add(step):
        if step == 4:
            monkeypatch.setattr(packet, "_op", theirs)

    steps = train(model, JOBS[job](model), between=add)
    assert steps[-1].work.own_s == pytest.approx(2 * FORWARD_S)
    assert calls
    assert packet._op is theirs


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [("CALL", "moved"), ("collectives", list), ("collectives", broken)],
    ids=["unknown release", "never called", "error"],
)
def test_hidden_collectives_leave_the_groups_time(job, is_sharded, name, value, monkeypatch):
    model = network(2, is_sharded=is_sharded)
    monkeypatch.setattr(functional, name, value)
    for work in works(train(model, JOBS[job](model))):
        assert (work.leaders, work.own_s) == ((2,), None)
        assert work.group_s > 2 * (FORWARD_S + GROUP_WAIT_S) - 1e-9
        assert job == "stage" or work.group_s == pytest.approx(2 * (FORWARD_S + GROUP_WAIT_S))


@pytest.mark.parametrize("job", JOBS)
def test_a_later_error_in_the_gaps_costs_only_what_rests_on_them(job, monkeypatch, caplog):
    model = network(2)

    def spoil(step):
        if step == 4:
            monkeypatch.setattr(gaps.Gaps, "_launch", broken)

    steps = train(model, JOBS[job](model), steps=10, between=spoil)
    first = steps[0].work
    last = steps[-1].work
    assert first.own_s
    if job == "stage":
        assert (last.group_s, last.own_s) == (pytest.approx(first.group_s), None)
    else:
        assert (last, steps[-1].blindness) == (None, Blindness.GROUPS)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("name", ["_forward_chunk", "_plan", "_subclasses"])
def test_an_error_in_the_chunks_leaves_the_steps_times(name, monkeypatch, caplog):
    model = network(2)
    passes = last_stage(model, 4)
    found = wrappable()
    monkeypatch.setattr(torch_pipeline, name, broken)
    steps = train(model, passes, steps=12)
    assert {(step.blindness, step.work) for step in steps} == {(Blindness.PROBE_ERROR, None)}
    assert len(caplog.messages) == 1
    assert replaced(found) == set()


def test_a_release_whose_schedules_run_elsewhere_leaves_the_steps_times(monkeypatch):
    model = network(2)
    monkeypatch.setattr(
        torch_pipeline, "_forward_chunk", lambda *_, **__: torch_pipeline.Chunk(0, -1)
    )
    steps = train(model, last_stage(model, 4))
    assert {(step.blindness, step.work) for step in steps} == {(Blindness.PIPELINE, None)}


def test_a_layer_that_comes_to_replay_a_graph_hides_its_collectives(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _graph: None)
    model = network(2)

    def capture(step):
        if step == 4:
            model[1].register_forward_pre_hook(lambda *_: torch.cuda.CUDAGraph.replay(None))

    steps = train(model, last_stage(model, 4), between=capture)
    assert [work.own_s is None for work in works(steps)] == [False, False, True, True]


def test_a_split_model_that_sends_to_a_peer_may_be_a_stage_so_it_gives_no_work():
    model = network(2)

    def passes():
        whole(model)()
        dist.send(torch.ones(1), 1)

    assert not any(works(train(model, passes)))


def test_gaps_that_hold_no_compute_give_no_work():
    model = nn.Sequential(nn.Linear(4, 4))
    group = init_device_mesh("cpu", (2, 2)).get_group(1)

    def reduce(_module, _inputs, output):
        collectives.all_reduce(output.detach(), "sum", group).wait()

    model[0].register_forward_hook(reduce)
    assert not any(works(train(model, whole(model))))


@pytest.mark.parametrize("job", JOBS)
def test_the_probe_adds_no_operation(job):
    model = network(2, is_sharded=True)
    passes = JOBS[job](model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def last_operations():
        for _ in range(4):
            with torch.profiler.profile() as profile:
                passes()
                optimizer.step()
        return [event.name for event in profile.events()]

    plain = last_operations()
    steps = []
    with Probe(steps.append, pytest.fail, CPU):
        assert last_operations() == plain
    assert steps[-1].work


@pytest.mark.parametrize("has_break", [False, True])
def test_a_layer_that_is_compiled_anew_under_the_wrappers_gets_the_same_graphs(has_break):
    group = init_device_mesh("cpu", (2, 2)).get_group(1)

    class Reducing(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            if has_break:
                torch._dynamo.graph_break()
            return outputs + collectives.all_reduce(outputs.detach(), "sum", group)

    def graphs(steps):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        model = torch.compile(Reducing(4, 4), backend=counter, dynamic=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(steps):
            model(torch.ones(2 + step // 5, 4)).sum().backward()
            optimizer.step()
        return counter.frame_count, counter.op_count

    plain = graphs(9)
    steps = []
    with Probe(steps.append, pytest.fail, CPU):
        assert graphs(9) == plain
    assert (steps[-1].number, steps[-1].blindness) == (9, Blindness.GROUPS)


@pytest.mark.parametrize("job", JOBS)
def test_a_wrapped_operator_is_still_found_in_the_compilers_tables(job):
    model = network(2)
    found = wrappable()
    table = {*functional.waits(), *(one.owner for one in functional.collectives())}
    lost = []

    def look_up(*_):
        if functional.CALL in replaced(found):
            lost.append([operator for operator in table if operator not in table])

    model[0].register_forward_hook(look_up)
    train(model, JOBS[job](model))
    assert len(lost) > 5
    assert not any(lost)


def test_selective_checkpointing_recomputes_no_collective_that_it_has_saved():
    saved = {torch.ops.aten.mm.default, torch.ops._c10d_functional.all_reduce.default}

    def is_saved(_context, operator, *_, **__):
        return operator in saved

    contexts = functools.partial(create_selective_checkpoint_contexts, is_saved)
    model = network(2)

    def checkpointed(forward, inputs):
        # The backward pass needs the reduction's result for this.
        return checkpoint(
            lambda x: forward(x).tanh(), inputs, use_reentrant=False, context_fn=contexts
        )

    for layer in model:
        layer.forward = functools.partial(checkpointed, layer.forward)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def reductions():
        with torch.profiler.profile() as profile:
            for _ in range(5):
                whole(model)()
                optimizer.step()
        return sum(event.name == "c10d::allreduce_" for event in profile.events())

    plain = reductions()
    steps = []
    with Probe(steps.append, pytest.fail, CPU):
        assert reductions() == plain > 0
    assert steps[-1].blindness is Blindness.GROUPS


@pytest.mark.parametrize("step", [2, 3, 4])
def test_one_early_collective_does_not_cost_a_data_parallel_job_its_marks(step):
    model = network(2, is_split=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    done = []

    def log_metric(_module, _inputs, output):
        if len(done) + 1 == step:
            collectives.all_reduce(output.detach().mean(), "sum", dist.group.WORLD).wait()

    model[0].register_forward_hook(log_metric)
    last = train(model, whole(model), steps=12, between=done.append)[-1]
    assert (last.blindness, bool(last.marks_s)) == (None, True)


def test_a_stage_whose_named_group_is_never_seen_to_be_waited_for_gives_no_work():
    model = network(2, is_split=False)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "cp"))
    assert not any(works(train(model, last_stage(model, 4))))
    # Later tests must not find it on the heap.
    del mesh
    gc.collect()
