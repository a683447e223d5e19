import numpy as np
import pytest

from raypower import Config
from raypower.control import Controller
from raypower.control.advice import Advisor
from raypower.measure.diagnosis import diagnose
from raypower.measure.lateness import MeasuredStep
from raypower.measure.sample import Sample
from raypower.measure.window import StepWindow
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.scenario import Event, Scenario


def diagnosed(steps=70, **fields):
    cluster, window = SimulatedCluster(Scenario(**fields)), StepWindow()
    for _ in range(steps):
        window.add(MeasuredStep(cluster.step(np.full(8, 700.0))[0]))
    return diagnose(window.summary(), [1970] * 8)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("kind", "size", "cause"),
    [
        ("poor-chip", 0.25, "power"),
        ("fan-failure", 0.5, "thermal"),
        ("outside-limit", 0.3, "external"),
        ("slow-loader", 0.05, "host"),
        ("more-work", 0.06, "work"),
    ],
)
def test_the_straggler_is_named_with_its_cause_and_evidence(parallel, kind, size, cause):
    found = diagnosed(parallel=parallel, spread=0.02, events=(Event(kind, 0, size, gpu=3),))
    first = found["stragglers"][0]
    assert (first["rank"], first["cause"]) == (3, cause)
    assert "of nominal" in first["evidence"][1]
    assert (found["gains"] is None) == (cause == "host")


def test_noise_is_nothing_to_gain():
    for seed in range(30):
        assert "nothing to gain" in diagnosed(30, spread=0.0, jitter=0.02, seed=seed)["summary"]


def test_a_job_that_its_caps_have_balanced_is_not_said_to_have_had_nothing_to_gain():
    cluster = SimulatedCluster(Scenario())
    controller = Controller(Config(mode="gpu-realloc", budget_w=4800), cluster.gpus)
    window = StepWindow()
    for _ in range(300):
        sample = cluster.step(controller.caps_w)[0]
        controller.observe(sample)
        window.add(MeasuredStep(sample))
    assert "has nothing more to gain" in diagnose(window.summary())["summary"]


@pytest.mark.parametrize(
    ("policy", "step_s", "swing_w", "setting"),
    [
        ("adaptive", 1.1, 0, "lower max_slowdown"),
        ("lit-silicon", 1.1, 0, "set policy to adaptive"),
        ("lit-silicon", 1.0, 20, "lower max_inc_w"),
    ],
)
def test_slower_steps_and_swinging_caps_name_the_setting_to_change(
    policy, step_s, swing_w, setting
):
    advisor = Advisor(Config(mode="gpu-red", policy=policy))
    for _ in range(30):
        advisor.see(1.0, np.array([700.0, 700.0]))
    assert advisor.advice() == []
    for step in range(80):
        advisor.see(step_s, np.array([600.0 + swing_w * (step % 2), 700.0]))
    [advice] = advisor.advice()
    assert setting in advice


def test_an_overshoot_that_is_soon_taken_back_gets_no_advice():
    advisor = Advisor(Config(mode="gpu-red", max_slowdown=0.1))
    for steps, step_s, cap_w in [(30, 1.0, 700.0), (40, 1.13, 500.0), (60, 1.09, 550.0)]:
        for _ in range(steps):
            advisor.see(step_s, np.array([cap_w]))
            assert advisor.advice() == []


def test_with_two_ranks_the_evidence_gives_the_whole_lag():
    window = StepWindow()
    marks_s = np.array([[0.04, 0.14], [0.01, 0.11]])
    for step in range(30):
        window.add(MeasuredStep(Sample(step=step, step_s=0.15, marks_s=marks_s, cap_w=[700, 700])))
    [straggler] = diagnose(window.summary())["stragglers"]
    assert "30.0 ms behind at the first mark" in straggler["evidence"][0]
