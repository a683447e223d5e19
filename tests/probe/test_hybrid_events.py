"""What a hybrid job's rank reports from a GPU's events, with a host that runs ahead."""

import pytest
from torch import nn
from torch.distributed import pipelining

from tests.probe.fake_hybrid import (
    BACKWARD_S,
    FORWARD_S,
    GROUP_WAIT_S,
    LOSS_S,
    OTHER_WAIT_S,
    gpu,
    last_stage,
    network,
    train,
    whole,
    works,
)

pytestmark = pytest.mark.usefixtures("hybrid_rank")


@pytest.mark.parametrize("layers", [16, 64])
def test_gaps_leave_out_the_groups_waits_and_have_a_bounded_number_of_events(layers):
    model = network(layers)
    for work in works(train(model, whole(model))):
        assert (work.stage, work.leaders, work.microbatches) == (0, (2,), 1)
        assert work.own_s == work.group_s == pytest.approx(8 * FORWARD_S)
    assert gpu.cuda.records == 17


def test_gaps_leave_out_fsdps_waits_and_its_group_is_not_a_layers():
    model = network(2, is_sharded=True)
    for work in works(train(model, whole(model))):
        assert work.leaders == (2,)
        assert work.own_s == pytest.approx(2 * FORWARD_S)


def test_a_step_is_as_long_as_the_gpu_took():
    model = network(4)
    ends_s = []
    steps = train(model, whole(model), between=lambda _: ends_s.append(gpu.cuda.compute.free_s))
    assert [step.step_s for step in steps] == pytest.approx([ends_s[-1] - ends_s[-2]] * 4)


def test_an_accumulation_is_one_step_whose_first_gaps_are_timed():
    model = network(16)
    for work in works(train(model, lambda: [whole(model)() for _ in range(3)])):
        assert (work.microbatches, work.own_s) == (3, pytest.approx(8 * FORWARD_S))


@pytest.mark.parametrize("schedule_type", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
@pytest.mark.parametrize("microbatches", [2, 4, 64])
def test_a_stages_time_has_every_microbatch_and_its_loss_and_no_wait(microbatches, schedule_type):
    model = network(2, is_split=False)
    expected_s = microbatches * (2 * FORWARD_S + LOSS_S + 2 * BACKWARD_S)
    for work in works(train(model, last_stage(model, microbatches, schedule_type))):
        assert (work.stage, work.leaders, work.microbatches) == (1, (), microbatches)
        assert work.own_s == work.group_s == pytest.approx(expected_s)
    assert gpu.cuda.records <= 13


def test_a_stage_that_gathers_its_parameters_in_every_chunk_leaves_that_out():
    model = network(3, is_split=False, is_sharded=True)
    steps = train(model, last_stage(model, 8))
    assert steps[-1].step_s > 8 * 6 * OTHER_WAIT_S
    for work in works(steps):
        assert work.leaders == ()
        assert work.group_s == pytest.approx(8 * (3 * FORWARD_S + LOSS_S + 3 * BACKWARD_S))


def test_a_split_stages_time_has_its_groups_waits_and_its_gaps_have_none():
    model = network(2)
    compute_s = 8 * (2 * FORWARD_S + LOSS_S + 2 * BACKWARD_S)
    for work in works(train(model, last_stage(model, 8))):
        assert work.leaders == (2,)
        assert work.own_s == pytest.approx(2 * FORWARD_S)
        assert work.group_s == pytest.approx(compute_s + 8 * 4 * GROUP_WAIT_S)


def test_two_runs_of_the_schedule_in_a_step_are_twice_the_work():
    model = network(1, is_split=False)
    run_schedule = last_stage(model, 4)
    for work in works(train(model, lambda: [run_schedule(), run_schedule()])):
        assert work.microbatches == 4
        assert work.group_s == pytest.approx(8 * (FORWARD_S + LOSS_S + BACKWARD_S))


def test_a_change_of_schedule_is_followed():
    model = network(1, is_split=False)
    schedules = iter([last_stage(model, 4)] * 5 + [last_stage(model, 16)] * 5)
    steps = train(model, lambda: next(schedules)(), steps=10)
    assert [work.microbatches for work in works(steps)] == [4, 4, 4, 16, 16, 16]
    assert steps[-1].work.group_s == pytest.approx(4 * steps[0].work.group_s)


def test_one_microbatch_holds_the_reduction_so_it_gives_no_work():
    model = network(1, is_split=False)
    assert not any(works(train(model, last_stage(model, 1, pipelining.ScheduleGPipe))))


def test_a_stage_whose_schedule_cannot_put_off_the_reductions_gives_no_work():
    model = nn.Sequential(network(1, is_split=False, is_sharded=True))
    assert not any(works(train(model, last_stage(model, 4))))
