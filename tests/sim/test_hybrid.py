import itertools

import numpy as np
import pytest

from raypower import Config
from raypower.control.bounds import Bounds
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.hybrid_oracle import HybridOracle
from raypower.sim.oracle import best_caps_w
from raypower.sim.parts import PARTS
from raypower.sim.pipeline import Pipeline
from raypower.sim.run import Fixed, run, uniform
from raypower.sim.scenario import Scenario

STAGES = 4
MICROBATCHES = 8


@pytest.mark.parametrize(
    ("schedule", "bubble"),
    [("gpipe", 1), ("1f1b", 1), ("interleaved", 1 / 2), ("zero-bubble", 1 / 3)],
)
def test_equal_stages_have_the_bubble_that_each_schedule_is_known_for(schedule, bubble):
    pipeline = Pipeline(schedule, STAGES, MICROBATCHES, send_s=0.0)
    time_s = pipeline.time_s(np.ones((STAGES, 1)), np.ones((MICROBATCHES, 1)))
    assert time_s == pytest.approx([1 + bubble * (STAGES - 1) / MICROBATCHES])


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_the_longest_path_is_the_derivative_of_the_time(schedule):
    random = np.random.default_rng(0)
    pipeline = Pipeline(schedule, STAGES, MICROBATCHES, send_s=0.001)
    stage_s = random.uniform(1, 1.5, (STAGES, 30))
    lengths = random.uniform(0.8, 1.2, (MICROBATCHES, 30))
    time_s, on_path = pipeline.longest_path(stage_s, lengths)
    nudged_s = [pipeline.time_s(stage_s + 1e-8 * nudge[:, None], lengths) for nudge in np.eye(4)]
    assert (np.array(nudged_s) - time_s) / 1e-8 == pytest.approx(on_path, abs=1e-5)


def test_a_slow_gpu_lengthens_the_step_and_not_its_peers_busy_time():
    scenario = Scenario(gpus=4, tensor=2, stages=2, microbatches=64, spread=0.0, jitter=0.0)
    even, slowed = (
        SimulatedCluster(scenario).step(np.array([cap_w, 700.0, 700, 700]))[0]
        for cap_w in (700, 400)
    )
    assert slowed.busy_s[0] > 1.15 * even.busy_s[0]
    assert slowed.step_s > 1.15 * even.step_s
    assert slowed.busy_s[1] == pytest.approx(even.busy_s[1])
    assert slowed.power_w[1] < 0.95 * even.power_w[1]


@pytest.mark.parametrize("budget_w", [None, 960])
def test_no_nearby_caps_beat_the_oracle(budget_w):
    scenario = Scenario(part=PARTS["a100"], gpus=3, stages=3, stage_loads=(1.1, 1.3, 1))
    config = Config(mode="gpu-realloc" if budget_w else "gpu-red", budget_w=budget_w)
    cluster = SimulatedCluster(scenario)
    base_w = uniform(config, cluster.gpus).caps_w
    expect = HybridOracle(cluster, Bounds(config, cluster.gpus), base_w).expect
    best_w = best_caps_w(scenario, config)
    best = expect(best_w)
    grid_w = itertools.product((-6, 0, 6), repeat=3)
    nearby_w = (np.minimum(best_w + change_w, 400) for change_w in grid_w)
    others = [expect(caps_w) for caps_w in nearby_w if caps_w.sum() <= (budget_w or 1200) + 0.1]
    if budget_w:
        assert best.step_s < 1.0005 * min(other.step_s for other in others)
        return
    allowed_s = 1.005 * expect(base_w).step_s
    assert best.step_s <= allowed_s
    assert best.energy_j < 1.001 * min(o.energy_j for o in others if o.step_s <= allowed_s)


@pytest.mark.parametrize(
    "job",
    [
        {"gpus": 16, "tensor": 8},
        {"gpus": 16, "tensor": 2, "stages": 4, "stage_loads": (1, 1, 1, 1.2), "microbatches": 16},
        {"gpus": 4, "stages": 4, "stage_loads": (1.6, 1, 1, 1), "microbatches": 4},
    ],
)
@pytest.mark.parametrize("mode", ["gpu-red", "gpu-realloc"])
def test_the_controller_gets_most_of_the_oracles_gain(job, mode):
    scenario = Scenario(step_s=4.0, **job)
    config = Config(mode=mode, budget_w=None if mode == "gpu-red" else 560 * scenario.gpus)
    settled = slice(200, 280)
    best_w = best_caps_w(scenario, config)
    base = run(scenario, config, 280, uniform)
    ours = run(scenario, config, 280)
    best = run(scenario, config, 280, lambda *_: Fixed(best_w))
    if mode == "gpu-red":
        assert ours.energy_change(base, settled) < 0.7 * best.energy_change(base, settled) < 0
        assert base.speed_change(ours, settled) < 0.007
    else:
        assert ours.speed_change(base, settled) > 0.7 * best.speed_change(base, settled) > 0
