"""The hybrid policy, through `Controller`, on a pipeline that shares nothing with the simulator."""

from collections import deque

import numpy as np
import pytest

from raypower import Config
from raypower.control import Controller, Gpu, Sample
from raypower.control.hybrid.step_model import Schedule, Softness, StepModel
from raypower.control.tenant_controller import TenantController
from raypower.measure.lateness import MeasuredStep
from raypower.measure.layout import Layout
from raypower.sim.pipeline import Pipeline

TOP_W = 600.0
RED = Config(mode="gpu-red", warmup_steps=20)


class Toy:
    """GPipe with two GPUs in each stage, time as a power of the cap, and no sensors."""

    def __init__(self, loads, microbatches, elasticity=0.4):
        self.microbatches = microbatches
        self.work_s = np.repeat(np.array(loads, dtype=float), 2)
        self.elasticity = elasticity
        self.gpus = [
            Gpu(id=f"g{i}", node="n", min_w=200, max_w=TOP_W, cap_w=TOP_W, stage=i // 2, group="g")
            for i in range(len(self.work_s))
        ]
        self._random = np.random.default_rng(0)

    def busy_s(self, caps_w):
        return self.work_s * (TOP_W / caps_w) ** self.elasticity

    def step_s(self, busy_s, _caps_w):
        stage_s = busy_s.reshape(-1, 2).max(axis=1)
        return stage_s.max() + (stage_s.sum() - stage_s.max()) / self.microbatches

    def sample(self, step, caps_w):
        busy_s = self.busy_s(caps_w) * np.exp(0.002 * self._random.standard_normal(len(caps_w)))
        return {
            "step": step,
            "step_s": self.step_s(busy_s, caps_w),
            "cap_w": caps_w,
            "busy_s": busy_s,
            "microbatches": self.microbatches,
        }


def drive(toy, config, steps=300, edit=lambda fields: fields, controller=None):
    """Returns the last caps, each step's slowdown against the first caps, and the reasons."""
    controller = controller or Controller(config, toy.gpus)
    base_w = controller.caps_w
    landing_w = deque([base_w] * 3, maxlen=3)
    slowdowns = []
    reasons = []
    for step in range(steps):
        caps_w = landing_w[0]
        decision = controller.observe(Sample(**edit(toy.sample(step, caps_w))))
        reasons += [decision.reason] if decision else []
        landing_w.append(controller.caps_w)
        now_s, base_s = (toy.step_s(toy.busy_s(own_w), own_w) for own_w in (caps_w, base_w))
        slowdowns.append(now_s / base_s - 1)
    return controller.caps_w, np.array(slowdowns), reasons


def worst_20_steps(slowdowns):
    return np.convolve(slowdowns, np.ones(20) / 20, "valid").max()


def under_budget(toy):
    return Config(mode="gpu-realloc", budget_w=480 * len(toy.gpus), warmup_steps=20)


def test_a_light_stage_gives_up_nearly_all_its_slack_when_microbatches_are_many():
    toy = Toy([1, 1.2], 128)
    caps_w, slowdowns, _ = drive(toy, RED, steps=250)
    assert toy.busy_s(caps_w)[:2] == pytest.approx([1.2, 1.2], rel=0.02)
    assert 0.002 < slowdowns[-50:].mean() < 0.007
    assert worst_20_steps(slowdowns) < 0.02


@pytest.mark.parametrize("elasticity", [0.15, 0.9])
def test_slack_is_left_alone_where_warm_up_and_cool_down_would_pay_for_it(elasticity):
    _, slowdowns, _ = drive(Toy([1, 1, 1, 1.6], 4, elasticity), RED, steps=250)
    assert 0.002 < slowdowns[-50:].mean() < 0.007
    assert worst_20_steps(slowdowns) < 0.02


def test_under_a_budget_four_microbatches_get_the_best_split_of_the_watts():
    toy = Toy([1, 1, 1, 1.6], 4)
    caps_w, slowdowns, _ = drive(toy, under_budget(toy), steps=150)
    splits_w = [np.repeat([(1920 - w) / 3] * 3 + [w], 2) for w in range(480, 601)]
    times_s = np.array([toy.step_s(toy.busy_s(own_w), own_w) for own_w in splits_w])
    assert slowdowns[-1] == pytest.approx(times_s.min() / times_s[0] - 1, rel=0.05)
    assert caps_w.sum() == pytest.approx(3840, abs=1)


def test_a_fast_gpu_is_slowed_to_its_groups_slowest_also_in_the_heavy_stage():
    toy = Toy([1, 1.3], 8)
    toy.work_s[2] *= 0.92
    caps_w, _, _ = drive(toy, RED, steps=200)
    fast_s, slow_s = toy.busy_s(caps_w)[2:]
    assert fast_s == pytest.approx(slow_s, rel=0.01)


@pytest.mark.parametrize("saves_power", [True, False])
def test_a_move_that_lengthens_the_step_is_taken_back_whatever_the_busy_times_say(saves_power):
    class Deceiving(Toy):
        def step_s(self, busy_s, caps_w):
            return super().step_s(busy_s, caps_w) * (TOP_W / caps_w[0]) ** 0.6

    toy = Deceiving([1, 1.3], 128)
    _, slowdowns, reasons = drive(toy, RED if saves_power else under_budget(toy), steps=600)
    assert reasons[1].startswith("taking back a move")
    assert worst_20_steps(slowdowns) < 0.02
    assert slowdowns[-200:].mean() < (0.007 if saves_power else 0.002)


def test_a_group_that_is_timed_as_a_whole_has_one_cap():
    def pooled(fields):
        return fields | {"busy_s": np.repeat(fields["busy_s"].reshape(-1, 2).max(axis=1), 2)}

    caps_w, _, _ = drive(Toy([1, 1.1, 1.2], 64), RED, steps=200, edit=pooled)
    assert caps_w[::2] == pytest.approx(caps_w[1::2], abs=1e-6)
    assert caps_w[0] < caps_w[2] - 30 < caps_w[4] - 60


@pytest.mark.parametrize(("microbatches", "is_cut"), [(4, False), (128, True)])
def test_the_microbatches_are_worked_out_if_they_are_not_given(microbatches, is_cut):
    toy = Toy([1, 1.2], microbatches)
    caps_w, slowdowns, _ = drive(toy, RED, 200, lambda fields: fields | {"microbatches": None})
    assert (caps_w[0] < 450) == is_cut
    assert slowdowns[-50:].mean() < 0.007


def test_when_another_stage_becomes_the_heavy_one_its_watts_come_back():
    toy = Toy([1, 1.2], 128)

    def swapping(fields):
        if fields["step"] == 150:
            toy.work_s = toy.work_s[::-1]
        return fields

    caps_w, slowdowns, _ = drive(toy, RED, steps=450, edit=swapping)
    assert caps_w[2] < 450 < 560 < caps_w[0]
    assert slowdowns[160:].max() < 0.02


@pytest.mark.parametrize(("first_w", "then_w"), [(560, 400), (300, 520)])
def test_a_long_steady_job_soon_has_the_best_caps_for_a_new_budget(first_w, then_w):
    toy = Toy([1, 1.3], 64)
    config = Config(mode="gpu-realloc", budget_w=4 * first_w, warmup_steps=20)
    controller = Controller(config, toy.gpus)
    steps_s = []

    def rebudgeted(fields):
        if fields["step"] == 500:
            controller.set_bounds(budget_w=4 * then_w)
        steps_s.append(fields["step_s"])
        return fields

    _, _, reasons = drive(toy, config, 570, rebudgeted, controller)
    equal_s = toy.step_s(toy.busy_s(np.full(4, then_w)), None)
    assert max(steps_s[507:]) < 1.01 * equal_s
    assert np.mean(steps_s[-10:]) < 0.96 * equal_s
    assert not any("taking back" in reason for reason in reasons)


def test_what_a_budget_cut_or_more_microbatches_do_is_not_blamed_on_a_move():
    toy = Toy([1, 1.3], 16)
    controller = Controller(RED, toy.gpus)

    def changing(fields):
        if fields["step"] == 120:
            controller.set_bounds(budget_w=1400)
        if fields["step"] in (30, 55):
            toy.microbatches += 1
            toy.work_s *= toy.microbatches / (toy.microbatches - 1)
        return fields

    caps_w, _, reasons = drive(toy, RED, 220, changing, controller)
    assert not any("taking back" in reason for reason in reasons)
    assert caps_w[0] < 330


def test_caps_that_are_rounded_down_are_not_asked_for_again_and_again():
    class Rounding(Toy):
        def sample(self, step, caps_w):
            return super().sample(step, np.floor(caps_w))

    toy = Rounding([1, 1.1, 1.2], 32, elasticity=0.9)
    _, _, reasons = drive(toy, Config(mode="gpu-realloc", budget_w=1700), steps=700)
    assert len(reasons) < 10


def test_a_small_bubble_is_learned_even_when_other_time_hides_it():
    class NearlyNoBubble(Toy):
        def step_s(self, busy_s, _caps_w):
            stage_s = busy_s.reshape(-1, 2).max(axis=1)
            return stage_s.max() + 0.1 * (stage_s.sum() - stage_s.max()) / 4 + 0.5

    caps_w, slowdowns, _ = drive(NearlyNoBubble([1, 1, 1, 1.3], 4), RED, steps=60)
    assert caps_w[:6].max() < 465
    assert slowdowns[-10:].mean() < 0.007


def test_the_first_move_allows_for_a_far_steeper_curve_than_it_expects():
    _, slowdowns, _ = drive(Toy([1, 1.045], 128, elasticity=1.1), RED, steps=60)
    assert 0 < slowdowns.max() < 0.02


def test_while_noise_may_explain_a_large_excess_no_further_watts_are_taken():
    random = np.random.default_rng(0)

    def noisy_and_slower(fields):
        slowness = 1.03 if fields["cap_w"].min() < TOP_W else 1.0
        return fields | {"step_s": fields["step_s"] * slowness * random.lognormal(0, 0.08)}

    _, _, reasons = drive(Toy([1, 1.6], 128), RED, steps=120, edit=noisy_and_slower)
    assert reasons
    assert not any("at the same speed" in reason for reason in reasons)


def test_checkpoints_and_impossible_values_do_not_upset_it():
    def spoiled(fields):
        if fields["step"] % 17 == 0:
            return fields | {"step_s": 30 * fields["step_s"]}
        if fields["step"] % 7 == 0:
            fields["busy_s"][1] = [np.nan, 0, -1, np.inf, 1e300][fields["step"] % 5]
        return fields

    caps_w, slowdowns, reasons = drive(Toy([1, 1.2], 128), RED, steps=250, edit=spoiled)
    assert caps_w[:2].max() < 420
    assert slowdowns[-50:].mean() < 0.007
    assert not any("taking back" in reason for reason in reasons)


def test_the_papers_rule_is_not_let_loose_on_a_pipeline():
    config = Config(mode="gpu-red", policy="lit-silicon", warmup_steps=20)
    _, slowdowns, _ = drive(Toy([1, 1.6], 4), config, steps=150)
    assert 0 < slowdowns[-1] < 0.008


def test_learned_caps_are_kept_when_a_restarted_job_shows_its_layout():
    toy = Toy([1, 1.2], 128)
    learned_w = np.array([400.0, 400, 600, 600])
    controller = TenantController(RED, toy.gpus, start_w=learned_w)
    controller.set_shares([])
    layout = Layout([0, 0, 1, 1], ["g"] * 4)
    controller.set_signal(False, layout)
    controller.observe_step(MeasuredStep(Sample(**toy.sample(0, learned_w)), layout))
    assert list(controller.caps_w) == list(learned_w)
    controller.set_signal(False, Layout([0, 1, 0, 1], ["g"] * 4))
    assert list(controller.caps_w) == [TOP_W] * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"busy_s": [1.0]}, "busy_s has shape"),
        ({"busy_s": None}, "needs marks_s or busy_s"),
        ({"busy_s": None, "marks_s": np.ones((4, 2))}, "a pipeline's sample needs busy_s"),
        ({"microbatches": 0}, "microbatches is 0"),
        ({"microbatches": 2.5}, "microbatches is 2.5"),
    ],
)
def test_a_malformed_sample_is_refused_with_its_cause(changes, cause):
    toy = Toy([1, 1], 8)
    with pytest.raises(ValueError, match=cause):
        Controller(RED, toy.gpus).observe(Sample(**toy.sample(0, np.full(4, TOP_W)) | changes))


@pytest.mark.parametrize("stage", [-1, 1.5, "2"])
def test_a_stage_that_is_no_place_in_a_pipeline_is_refused(stage):
    with pytest.raises(ValueError, match="expected a whole number from 0"):
        Gpu(id="g", node="n", min_w=200, max_w=700, cap_w=700, stage=stage)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("microbatches", [1, 4, 6, 32])
def test_the_step_model_agrees_with_a_schedule_laid_out_pass_by_pass(schedule, microbatches):
    stage_s = np.random.default_rng(microbatches).uniform(1, 1.6, (6, 20))
    pipeline = Pipeline(schedule, 6, microbatches, send_s=0.0)
    layout = Layout(range(6), [None] * 6)
    model = StepModel(layout, microbatches, Schedule(schedule == "1f1b", bubble=1.0))
    modelled = [model.log_time(np.log(own_s), Softness(1e-6, 1e-6)) for own_s in stage_s.T]
    laid_out_s = pipeline.time_s(stage_s, np.ones((microbatches, 20)))
    assert np.exp(modelled) == pytest.approx(laid_out_s, rel=0.015)


@pytest.mark.parametrize("groups", ["aabbaabb", "aabbaaaa"])
@pytest.mark.parametrize("in_lockstep", [False, True])
def test_the_step_models_weights_are_its_derivatives(groups, in_lockstep):
    schedule = Schedule(alternates=True, bubble=1.0, crowding=0.03, in_lockstep=in_lockstep)
    model = StepModel(Layout([0] * 4 + [1] * 4, list(groups)), 8, schedule)
    log_busy = np.random.default_rng(0).normal(0, 0.02, 8)
    softness = Softness(0.01, 0.01)
    log_time, weights = model.weigh(log_busy, softness)
    nudged = [model.log_time(log_busy + nudge, softness) for nudge in 1e-7 * np.eye(8)]
    assert (np.array(nudged) - log_time) / 1e-7 == pytest.approx(weights, abs=1e-4)
