"""The saving of a made-up job, whose true saving is known exactly."""

import json
import math

import numpy as np
import pytest

from benchmarks import savings
from raypower.config import Config
from raypower.control.tenant_controller import TenantController
from raypower.measure.phase import Phase
from raypower.measure.reading import read_unmarked
from raypower.measure.sample import Sample
from raypower.measure.saving import Saving
from raypower.measure.saving_meter import SavingMeter
from raypower.measure.step_changes import Finding, StepChanges
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.scenario import Event, Scenario

GPUS = 4
WARM_UP = 50


class Job:
    """After its warm-up its caps are cut by 10%, but for a block of 7 steps at each of `blocks`.

    A cut lowers the draw by `bite` of its watts. Each reading is `lag` steps late.
    """

    def __init__(self, blocks=(300,), lag=0):
        self.meter = SavingMeter()
        self.step_s = 0.8
        self.baseline_w = 700.0
        self.draw = 0.9
        self.bite = 0.5
        self.sensor = lambda power_w: power_w
        self.true_j = 0.0
        self._blocks = blocks
        self._lag = lag
        self._draws_w = []
        self._random = np.random.default_rng(0)

    def run(self, steps, stall_s=0.0):
        for _ in range(steps):
            step = len(self._draws_w)
            in_block = any(0 <= step - first < 7 for first in self._blocks)
            tuned_w = self.baseline_w * (1.0 if step < WARM_UP else 0.9)
            cap_w = self.baseline_w if in_block else tuned_w
            saved_w = self.bite * (self.baseline_w - cap_w)
            self.true_j += GPUS * saved_w * self.step_s
            self._draws_w.append(100.0 if stall_s else self.draw * self.baseline_w - saved_w)
            noise = 1 + 0.002 * self._random.standard_normal(GPUS + 1)
            sample = Sample(
                step=step,
                step_s=self.step_s * noise[-1] + stall_s,
                cap_w=np.full(GPUS, cap_w),
                power_w=self.sensor(self._draws_w[max(step - self._lag, 0)] * noise[:-1]),
            )
            self.meter.see(
                read_unmarked(sample),
                Phase.BASELINE if in_block else Phase.TUNED,
                np.full(GPUS, tuned_w),
                np.full(GPUS, self.baseline_w),
            )
        return self

    @property
    def saving(self):
        fields = self.meter.saving().fields()
        json.dumps(fields, allow_nan=False)
        return fields

    def assert_measured(self, within=0.1):
        saving = self.saving
        assert 0 < saving["low_j"] <= self.true_j <= saving["high_j"]
        assert saving["saved_j"] == pytest.approx(self.true_j, rel=within)
        assert not saving["inconclusive"]


@pytest.mark.parametrize("lag", [0, 2, 4])
def test_a_block_no_longer_than_the_sensors_lag_still_shows_the_whole_saving(lag):
    Job(lag=lag).run(500).assert_measured()


def test_with_no_block_there_is_no_saving():
    assert Job(blocks=()).run(500).saving is None


def test_caps_that_do_not_bite_are_inconclusive():
    job = Job()
    job.bite = 0.0
    assert job.run(500).saving["inconclusive"]


@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_a_change_of_workload_just_before_a_block_is_not_taken_for_a_saving(factor):
    job = Job(lag=2).run(294)
    job.step_s *= factor
    job.draw = 0.8
    job.run(300).assert_measured(within=0.15)


def test_what_was_measured_is_not_claimed_for_a_workload_that_only_draws_less():
    job = Job().run(400)
    job.draw = 0.6
    job.bite = 0.0
    saving = job.run(1200).saving
    assert saving["low_j"] <= job.true_j <= saving["high_j"]
    assert saving["saved_j"] < 2.5 * job.true_j


def test_a_job_that_returns_to_a_workload_keeps_that_workloads_evidence():
    job = Job().run(400)
    job.step_s *= 1.1
    job.run(20)
    job.step_s /= 1.1
    job.run(2000).assert_measured()


@pytest.mark.parametrize("at", [2, 280, 320])
def test_a_stall_saves_nothing_and_hides_nothing(at):
    Job(lag=2).run(at).run(1, stall_s=200.0).run(500 - at).assert_measured()


def test_a_budget_that_lowers_the_baseline_is_not_counted_as_a_saving():
    job = Job(blocks=(300, 600)).run(400)
    for baseline_w in np.linspace(700, 500, 20):
        job.baseline_w = baseline_w
        job.run(1)
    job.run(400).assert_measured()


def test_a_gpu_with_no_readings_counts_like_the_others():
    job = Job()
    job.sensor = lambda power_w: np.append(power_w[1:], math.nan)
    job.run(500).assert_measured()


@pytest.mark.parametrize("reading_w", [math.nan, 0.0, 600.0])
def test_sensors_that_are_missing_or_stuck_give_no_saving(reading_w):
    job = Job()
    job.sensor = lambda power_w: np.full(GPUS, reading_w)
    assert job.run(500).saving is None


def test_parts_add_up_and_one_with_no_block_only_widens_the_interval():
    measured = Job().run(500)
    short = Job(blocks=()).run(55)
    whole = measured.meter.saving().plus(short.meter.saving())
    assert whole.saved_j.value == measured.saving["saved_j"]
    assert whole.saved_j.high >= measured.saving["high_j"] + short.true_j
    assert Saving.from_fields(whole.fields()) == whole


@pytest.mark.parametrize(
    ("control", "scenario"),
    [
        ("per-gpu", Scenario(gpus=16, events=(Event("workload-change", 200, 0.3),))),
        ("per-gpu", Scenario(gpus=16, step_s=12.0)),
        ("uniform", Scenario(gpus=16)),
        ("hybrid", Scenario(gpus=8, tensor=2, stages=2, microbatches=4)),
    ],
)
def test_each_kind_of_control_finds_what_a_twin_at_the_baseline_shows(control, scenario):
    config = Config(mode="gpu-red", max_slowdown=0.02)
    result = savings.measure(savings.Case(scenario, config, 450, control))
    assert result.is_covered
    assert not result.saving["inconclusive"]
    assert result.saving["saved_j"] == pytest.approx(result.true_j, rel=0.25)


def test_a_job_with_short_steps_runs_a_block_long_enough_for_the_sensors():
    """Its caps land at once, so no late heartbeat lengthens the block."""
    cluster = SimulatedCluster(Scenario(step_s=0.1))
    twin = SimulatedCluster(cluster.scenario)
    controller = TenantController(Config(mode="gpu-red", max_slowdown=0.05), cluster.gpus)
    found_w = controller.caps_w
    true_j = 0.0
    for _ in range(800):
        sample, tuned = cluster.step(controller.caps_w)
        _, untuned = twin.step(found_w)
        true_j += untuned.power_w.sum() * untuned.step_s - tuned.power_w.sum() * tuned.step_s
        controller.observe(sample)
    saving = controller.saving.fields()
    assert 0 < saving["low_j"] <= true_j <= saving["high_j"]


@pytest.mark.parametrize(("step_s", "every"), [(0.3, 10), (1.0, 5)])
def test_a_slightly_slower_step_every_few_seconds_does_not_hide_the_saving(step_s, every):
    logs = tuple(Event("checkpoint", at, 0.1, 1) for at in range(every - 1, 550, every))
    config = Config(mode="gpu-red", max_slowdown=0.05)
    result = savings.measure(savings.Case(Scenario(step_s=step_s, events=logs), config, 550))
    assert result.is_covered
    assert not result.saving["inconclusive"]
    assert result.saving["saved_j"] == pytest.approx(result.true_j, rel=0.25)


def test_a_slow_step_just_after_a_move_does_not_make_a_new_workload():
    changes = StepChanges()
    for _ in range(20):
        changes.see(0.318, move=0.0)
    changes.see(0.302, move=0.1)
    findings = [changes.see(step_s, move=0.0) for step_s in [0.327, *[0.302] * 20]]
    assert Finding.NEW_WORKLOAD not in findings


def test_the_papers_rule_runs_no_blocks_and_so_gives_no_saving():
    config = Config(mode="gpu-red", policy="lit-silicon")
    result = savings.measure(savings.Case(Scenario(), config, 400))
    assert result.true_j > 0
    assert result.saving is None
