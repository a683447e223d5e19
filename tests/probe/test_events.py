"""The CUDA path: the real probe on a model of streams, and on a GPU if there is one."""

import threading

import pytest
import torch
from torch import nn

from raypower.probe.clocks import END, EventClock
from raypower.probe.probe import Probe
from tests.probe.fake_cuda import FakeCuda

LAYERS, LAYER_S, WAIT_S = 20, 0.01, 0.05
STEP_S = 3 * LAYERS * LAYER_S + WAIT_S
CPU = torch.device("cpu")


def train(cuda, steps, before_optimizer=lambda step: None):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(LAYERS)))
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def run(span_s):
        cuda.compute.run(span_s)

    def after_layer(_layer, _inputs, output):
        run(LAYER_S)
        output.register_hook(lambda _: run(2 * LAYER_S))

    for layer in model:
        layer.register_forward_hook(after_layer)
    # As DDP does: late in the pass, it queues the wait for its reductions.
    model[0].bias.register_hook(lambda _: queue(lambda: run(WAIT_S)))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0), []
    with Probe(seen.append, pytest.fail, CPU, lambda device: EventClock(cuda, device)) as probe:
        probe.watch(model)
        for step in range(steps):
            model(torch.ones(1, 2)).sum().backward()
            before_optimizer(step)
            optimizer.step()
    return seen


def test_a_host_far_ahead_gets_the_devices_times_from_a_reused_pool():
    cuda = FakeCuda()

    def stay_five_steps_ahead(step):
        cuda.host_s = max(0, step - 4) * STEP_S - 0.001

    steps = train(cuda, 100, stay_five_steps_ahead)
    assert len(steps) > 85
    for step in steps:
        assert step.step_s == pytest.approx(STEP_S)
        assert step.phases_s == pytest.approx((0.2, 0.4, WAIT_S))
    assert cuda.records <= 16 * 100
    assert cuda.created <= 16 * 8
    assert cuda.threads == {threading.current_thread()}


def test_a_gpu_that_never_catches_up_costs_steps_and_not_memory():
    assert train(cuda := FakeCuda(), 100) == []
    assert cuda.created <= 16 * 17


def test_a_host_that_synchronises_and_dawdles_before_the_optimizer_does_not_shift_the_origin():
    cuda = FakeCuda()

    def dawdle(_step):
        cuda.host_waits()
        cuda.host_s += 0.005

    last = train(cuda, 10, dawdle)[-1]
    assert last.marks_s[0] == pytest.approx(0.005)
    assert max(last.marks_s) == pytest.approx(0.605)


def test_a_graph_capture_is_left_alone_and_its_steps_are_not_measured():
    cuda = FakeCuda()

    def capture_steps_10_and_11(step):
        cuda.host_waits()
        cuda.capturing = step in (9, 10)

    steps = train(cuda, 20, capture_steps_10_and_11)
    assert {11, 12, 13}.isdisjoint(step.number for step in steps)
    assert steps[-1].number == 20
    assert [step.step_s for step in steps] == pytest.approx([STEP_S] * len(steps))


def test_a_prefetch_on_another_stream_does_not_move_a_mark():
    cuda = FakeCuda()
    clock = EventClock(cuda, None)
    for _ in range(2):
        clock.stamp(0)
        gathered_s = cuda.side.run(1.0)
        cuda.compute.run(0.1)
        cuda.current = cuda.side
        clock.stamp(1)
        cuda.current = cuda.compute
        cuda.compute.run(0.1, after_s=gathered_s)
        clock.stamp(END)
        cuda.host_waits()
        known = list(clock.close("step"))
    assert known == [("step", pytest.approx({0: 0, 1: 0.1, END: 1.1}))]


def test_the_probe_adds_no_operation_and_a_users_profiler_keeps_working():
    def operations(watched):
        model, seen = nn.Linear(2, 2), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with Probe(seen.append, pytest.fail, CPU) as probe, torch.profiler.profile() as profile:
            probe.watch(model) if watched else probe.__exit__()
            for _ in range(5):
                model(torch.ones(1, 2)).sum().backward()
                optimizer.step()
        assert bool(seen) == watched
        names = [event.name for event in profile.events()]
        return names[names.index("aten::ones") :]

    assert operations(True) == operations(False)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_times_the_device_with_no_synchronisation_and_survives_a_capture():
    device, seen = torch.device("cuda"), []
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).to(device)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(4096, 2048).to(device)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    with Probe(seen.append, pytest.fail, device) as probe, torch.cuda.stream(torch.cuda.Stream()):
        probe.watch(model)
        for _ in range(3):
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in range(6):
                    step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
    assert len(seen) >= 8
    assert all(0 <= s.marks_s[0] < max(s.marks_s) <= s.step_s for s in seen)
