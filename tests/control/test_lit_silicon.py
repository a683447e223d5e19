import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from raypower import Config
from raypower.control import Controller, Gpu, Sample
from tests.builders import gpus, sample

EVERY_STEP = {"policy": "lit-silicon", "warmup_steps": 0, "sample_every": 1, "window": 1}


def controller(found, **settings):
    return Controller(Config(**{**EVERY_STEP, **settings}), found)


def test_gpu_red_cuts_each_leader_in_proportion_to_its_lead():
    red = controller(gpus(3), mode="gpu-red")
    decision = red.observe(sample(0, [0.9, 0.95, 1.0], red.caps_w))
    assert decision.caps_w == pytest.approx([685, 692.5, 700])
    assert decision.reason == "g2 is last (+0.0 W); g0 leads it by 100.0 ms (-15.0 W)"


def test_gpu_realloc_rounds_up_what_it_takes_back():
    realloc = controller(gpus(2), mode="gpu-realloc", budget_w=1200)
    realloc.observe(sample(0, [0.9, 1.0], realloc.caps_w))
    assert realloc.caps_w == pytest.approx([600 - 8, 615 - 8])


def test_moves_shrink_with_the_lead_over_the_largest_seen():
    red = controller(gpus(2), mode="gpu-red", max_inc_w=20)
    red.observe(sample(0, [0.9, 1.0], red.caps_w))
    red.observe(sample(1, [0.975, 1.0], red.caps_w))
    assert red.caps_w == pytest.approx([700 - 20 - 5, 700])


def test_it_acts_on_each_window_of_samples_after_the_warm_up():
    red = controller(gpus(2), mode="gpu-red", warmup_steps=50, sample_every=10, window=3)
    acted = [step for step in range(131) if red.observe(sample(step, [0.9, 1.0], red.caps_w))]
    assert acted == [70, 100, 130]


@pytest.mark.parametrize(("aggregate", "last"), [("sum", 0), ("max", 1), ("last", 2)])
def test_aggregate_chooses_the_straggler(aggregate, last):
    leads_s = np.array([[0, 0, 0.5], [0.3, 0.3, 0.3], [0.6, 0.6, 0]])
    red = controller(gpus(3), mode="gpu-red", aggregate=aggregate)
    red.observe(Sample(step=0, step_s=1, marks_s=1 - leads_s, cap_w=red.caps_w))
    assert red.caps_w.argmax() == last


def test_equal_leads_move_nothing():
    red = controller(gpus(4), mode="gpu-red")
    assert red.observe(sample(0, [1, 1, 1, 1], red.caps_w)) is None
    assert list(red.caps_w) == [700] * 4


@st.composite
def jobs(draw):
    found = []
    for index in range(draw(st.integers(1, 9))):
        min_w, cap_w, max_w = sorted(draw(st.floats(50, 1200)) for _ in range(3))
        node = f"n{draw(st.integers(0, 2))}"
        found.append(Gpu(id=f"g{index}", node=node, min_w=min_w, max_w=max_w, cap_w=cap_w))
    floors_w = sum(gpu.min_w for gpu in found)
    slack = st.none() | st.floats(1e-6, 3000).map(lambda extra_w: floors_w + extra_w)
    settings = {
        "mode": draw(st.sampled_from(["gpu-red", "gpu-realloc"])),
        "aggregate": draw(st.sampled_from(["sum", "max", "last"])),
        "max_inc_w": draw(st.floats(0.1, 900)),
        "budget_w": draw(slack),
        "node_budget_w": draw(slack),
    }
    mark_s = st.sampled_from([0.0, 1.0, np.nan]) | st.floats(0, 10) | st.floats()
    marks_s = arrays(float, st.tuples(st.just(len(found)), st.integers(0, 3)), elements=mark_s)
    return found, settings, draw(st.lists(marks_s, min_size=1, max_size=12))


@given(jobs())
@pytest.mark.filterwarnings("ignore:overflow")
def test_for_any_leads_caps_stay_within_floor_ceiling_and_budgets(job):
    found, settings, steps = job
    rule = controller(found, **settings)
    ceilings_w = [gpu.cap_w if settings["mode"] == "gpu-red" else gpu.max_w for gpu in found]
    for step, marks_s in enumerate(steps):
        rule.observe(Sample(step=step, step_s=1.0, marks_s=marks_s, cap_w=rule.caps_w))
        caps_w = rule.caps_w
        assert (caps_w >= [gpu.min_w for gpu in found]).all()
        assert (caps_w <= ceilings_w).all()
        assert caps_w.sum() <= (settings["budget_w"] or np.inf)
        for node in {gpu.node for gpu in found}:
            on_node = [gpu.node == node for gpu in found]
            assert caps_w[on_node].sum() <= (settings["node_budget_w"] or np.inf)
