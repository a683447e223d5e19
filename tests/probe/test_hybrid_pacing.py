"""A simulated GPU holds a hybrid job's rank to its pace, on a virtual clock."""

from types import SimpleNamespace

import pytest
import torch

from raypower.devices.simulated import SimulatedGpu
from raypower.probe import clocks, pacing
from raypower.probe.probe import Probe
from raypower.sim.demo_gpu import DemoGpu
from raypower.train import simulated_pace
from raypower.train.simulated_pace import SimulatedPace
from tests.probe import fake_hybrid
from tests.probe.fake_hybrid import CPU, last_stage, network, whole

pytestmark = pytest.mark.usefixtures("hybrid_rank")

JOBS = {
    "tensor": lambda layers: (network(layers), whole),
    "stage": lambda layers: (network(layers, is_split=False), lambda model: last_stage(model, 8)),
    "split stage": lambda layers: (network(layers), lambda model: last_stage(model, 8)),
}


@pytest.fixture
def paced(tmp_path, monkeypatch):
    """Trains on a new simulated GPU. The layers and the waits take the host's time."""
    time = SimpleNamespace(now_s=0.0)

    def sleep(span_s):
        time.now_s += span_s

    time.sleep = sleep
    time.monotonic = lambda: time.now_s
    time.thread_time = lambda: 0.0
    for module in (clocks, pacing, simulated_pace):
        monkeypatch.setattr(module, "time", time)
    monkeypatch.setattr(fake_hybrid, "run", sleep)

    def train(job, layers=2, cap_w=700):
        gpu = SimulatedGpu(tmp_path, f"sim-{layers}-{cap_w}", time.monotonic)
        gpu.install(DemoGpu.at(0, 0))
        gpu.set_cap_w(cap_w)
        model, passes_of = JOBS[job](layers)
        passes = passes_of(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        steps = []
        with Probe(steps.append, pytest.fail, CPU, paced=SimulatedPace(gpu, gpu.twin())):
            for _ in range(8):
                passes()
                optimizer.step()
        power_w = gpu.telemetry().power_w
        return SimpleNamespace(last=steps[-1], power_w=power_w, slowness=gpu.compute(1.0))

    return train


@pytest.mark.parametrize("job", JOBS)
def test_a_ranks_own_time_follows_its_gpus_speed(paced, job):
    fast = paced(job)
    slow = paced(job, cap_w=400)
    expected = slow.slowness / fast.slowness
    assert expected > 1.1
    assert slow.last.work.own_s / fast.last.work.own_s == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_stages_time_follows_its_load_and_its_waits_are_not_paced(paced, layers):
    run = paced("stage", layers)
    computed_s = 8 * (
        layers * (fake_hybrid.FORWARD_S + fake_hybrid.BACKWARD_S) + fake_hybrid.LOSS_S
    )
    assert run.last.work.group_s == pytest.approx(1.5 * run.slowness * computed_s, rel=0.01)
    # It waits for each activation, and for each gradient to be sent.
    waits_s = 2 * 8 * fake_hybrid.OTHER_WAIT_S
    assert run.last.step_s == pytest.approx(run.last.work.group_s + waits_s, rel=0.01)


def test_a_stage_that_waits_for_more_of_the_step_draws_less(paced):
    assert paced("stage", layers=1).power_w < 0.9 * paced("stage", layers=6).power_w
