import numpy as np
import pytest

from raypower import Config
from raypower.control import Controller
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.gpu import GpuModel


def before_and_after(**settings):
    cluster = SimulatedCluster(nodes=2, gpus_per_node=2)
    controller = Controller(Config(policy="lit-silicon", **settings), cluster.gpus)
    samples = []
    for _ in range(1500):
        samples.append(cluster.step(controller.caps_w))
        controller.observe(samples[-1])
    return samples[49], samples[-1]


def test_clock_rises_with_the_cap_and_falls_with_heat():
    model = GpuModel.at(0, 0)
    assert model.clock_mhz(500, 60) < model.clock_mhz(700, 60) > model.clock_mhz(700, 80)


def test_temperature_follows_draw_with_a_lag():
    model = GpuModel.at(0, 0)
    assert 30 < model.temp_after_c(30, 700, 1) < model.temp_after_c(30, 700, 100)
    assert model.temp_after_c(30, 300, 100) < model.temp_after_c(30, 700, 100)


def test_gpu_red_saves_power_at_the_same_speed():
    before, after = before_and_after(mode="gpu-red")
    assert after.power_w.sum() < 0.96 * before.power_w.sum()
    assert after.step_s == pytest.approx(before.step_s, rel=0.002)


def test_gpu_realloc_gains_speed_by_moving_watts_between_nodes():
    before, after = before_and_after(mode="gpu-realloc", budget_w=2400)
    assert before.step_s / after.step_s > 1.03
    assert after.cap_w.sum() <= 2400
    assert after.cap_w[2:].sum() > 1250


def test_a_node_budget_bounds_what_crosses():
    _, after = before_and_after(mode="gpu-realloc", budget_w=2400, node_budget_w=1220)
    assert 1200 < after.cap_w[2:].sum() <= 1220


def test_a_seed_repeats_its_run():
    def step_s(seed):
        return SimulatedCluster(1, 4, jitter=0.02, seed=seed).step(np.full(4, 700.0)).step_s

    assert step_s(1) == step_s(1) != step_s(2)
