import numpy as np
import pytest

from raypower import Config, ConfigError
from raypower.control import Controller, Gpu, Sample
from tests.builders import gpus, sample

EVERY_STEP = {"policy": "lit-silicon", "warmup_steps": 0, "sample_every": 1, "window": 1}


def test_caps_fit_the_budget_from_construction_on():
    controller = Controller(Config(mode="gpu-realloc", budget_w=2000), gpus(4))
    assert controller.caps_w == pytest.approx([500] * 4)


def test_observe_mode_moves_nothing_even_under_a_budget():
    controller = Controller(Config(budget_w=1000, **EVERY_STEP), gpus(2))
    assert controller.observe(sample(0, [0.5, 1.0], [700, 700])) is None
    assert list(controller.caps_w) == [700, 700]


def test_an_impossible_budget_is_refused_with_the_numbers():
    with pytest.raises(ConfigError) as caught:
        Controller(Config(mode="gpu-realloc", budget_w=1200), gpus(8))
    assert str(caught.value) == (
        "budget_w=1200 is below the 1600 W that 8 GPUs need at their 200 W floor; "
        "raise it or use fewer GPUs"
    )


@pytest.mark.parametrize(
    "bounds", [{"node_budget_w": 300}, {"min_cap_w": 800}, {"max_cap_w": 100}, {"window": 2}]
)
def test_refused_bounds_are_named_and_change_nothing(bounds):
    controller = Controller(Config(mode="gpu-realloc", budget_w=1200), gpus(2))
    with pytest.raises(ConfigError, match=next(iter(bounds))):
        controller.set_bounds(**bounds)
    assert list(controller.caps_w) == [600, 600]


def test_a_lowered_budget_is_met_at_once():
    controller = Controller(Config(mode="gpu-realloc", budget_w=1200), gpus(2))
    controller.set_bounds(budget_w=900)
    assert controller.caps_w == pytest.approx([450, 450])


@pytest.mark.parametrize(
    ("arrivals_s", "step_s"),
    [([np.nan, 1], 1), ([-1, 1], 1), ([np.inf, 1], 1), ([0.5, 1], np.nan), ([0.5, 1], 0)],
)
def test_an_unusable_sample_moves_no_cap(arrivals_s, step_s):
    controller = Controller(Config(mode="gpu-red", **EVERY_STEP), gpus(2))
    assert controller.observe(sample(0, arrivals_s, [700, 700], step_s)) is None
    assert list(controller.caps_w) == [700, 700]


@pytest.mark.parametrize(
    "fields", [{"marks_s": [1, 2]}, {"marks_s": np.ones((3, 2))}, {"power_w": [1]}]
)
def test_a_sample_of_the_wrong_shape_names_its_field(fields):
    good = {"step": 0, "step_s": 1.0, "marks_s": np.ones((2, 2)), "cap_w": [700, 700]}
    with pytest.raises(ValueError, match=f"{next(iter(fields))} has shape"):
        Controller(Config(), gpus(2)).observe(Sample(**good | fields))


def test_a_caller_cannot_change_the_caps_through_the_array():
    controller = Controller(Config(mode="gpu-red"), gpus(2))
    controller.caps_w[0] = 9000
    assert controller.caps_w[0] == 700


def test_bad_gpus_are_refused():
    with pytest.raises(ValueError, match="2 GPUs have the id 'g0'"):
        Controller(Config(), gpus(1) * 2)
    with pytest.raises(ValueError, match="at least one GPU"):
        Controller(Config(), [])
    with pytest.raises(ValueError, match="min_w=800"):
        Gpu(id="g", node="n", min_w=800, max_w=700, cap_w=700)


@pytest.mark.parametrize("policy", ["adaptive", "lit-silicon"])
def test_absurd_marks_and_draws_are_passed_over(policy):
    settings = {"warmup_steps": 0, "prove": True, "proof_block_s": 3}
    controller = Controller(Config(mode="gpu-red", policy=policy, **settings), gpus(2))
    for step in range(300):
        caps_w = controller.caps_w
        ends_s = np.array([1, 1.1]) * (700 / caps_w) ** 0.5
        marks_s = np.c_[[0.01, 0.01], ends_s * (1e308 / 2 if step % 7 == 0 else 1)]
        power_w = caps_w * (1e300 if step % 5 == 0 else 1)
        controller.observe(
            Sample(step=step, step_s=ends_s.max(), marks_s=marks_s, cap_w=caps_w, power_w=power_w)
        )
    assert controller.caps_w[0] < 690
    assert -0.2 < controller.proof["power"]["change"] < 0
