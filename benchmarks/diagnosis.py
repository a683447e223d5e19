"""How often the diagnosis names the right cause, and the proof's intervals cover the truth."""

import itertools
from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, fixed, in_parallel, realloc, table
from raypower.config import Config, with_changes
from raypower.control.tenant_controller import TenantController
from raypower.measure.diagnosis import diagnose
from raypower.measure.lateness import MeasuredStep
from raypower.measure.window import StepWindow
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.parts import PARTS
from raypower.sim.run import play, run, uniform
from raypower.sim.scenario import Event, Scenario

CASES, BALANCED, PROOFS = 100, 600, 200
CULPRIT = 3
EVENTS = {
    "power": Event("poor-chip", 0, 0.25, gpu=CULPRIT),
    "thermal": Event("fan-failure", 0, 0.5, gpu=CULPRIT),
    "external": Event("outside-limit", 0, 0.3, gpu=CULPRIT),
    "host": Event("slow-loader", 0, 0.05, gpu=CULPRIT),
    "work": Event("more-work", 0, 0.06, gpu=CULPRIT),
}


def scenario_of(seed: int, **fields) -> Scenario:
    random = np.random.default_rng(seed)
    return Scenario(
        part=PARTS["h100"].with_elasticity(random.uniform(0.2, 0.9)),
        gpus=int(random.choice([4, 8, 64])),
        parallel=str(random.choice(["ddp", "fsdp"])),
        jitter=random.uniform(0.002, 0.02),
        seed=seed,
        **fields,
    )


def first_straggler(case: tuple[str | None, int]) -> tuple[int, str] | None:
    cause, seed = case
    # The other GPUs differ a little, or in a balanced case not at all.
    fields = {"spread": 0.02, "events": (EVENTS[cause],)} if cause else {"spread": 0.0}
    cluster, window = SimulatedCluster(scenario_of(seed, **fields)), StepWindow()
    caps_w = np.array([gpu.cap_w for gpu in cluster.gpus], dtype=float)
    for _ in range(70 if cause else 30):
        window.add(MeasuredStep(cluster.step(caps_w)[0]))
    found = diagnose(window.summary())["stragglers"]
    return (found[0]["rank"], found[0]["cause"]) if found else None


def covered(seed: int) -> list[float]:
    """The truth is a run held at the tuned caps, against one held at the baseline's."""
    scenario = replace(scenario_of(seed, drift_per_h=0.02, step_s=2.0), gpus=8)
    config = realloc(8) if seed % 2 else Config(mode="gpu-red")
    controller = TenantController(with_changes(config, prove=True), SimulatedCluster(scenario).gpus)
    tuned_w = []
    for _ in play(scenario, config, lambda *_: controller):
        proof = controller.proof
        if (controller.caps_w != controller.baseline_w).any():
            tuned_w.append(controller.tuned_w)
        if proof["done"]:
            break
    tuned_w = tuned_w[len(tuned_w) // 13 :] or [controller.tuned_w]
    steps = slice(50, 350)
    base = run(scenario, config, steps.stop, uniform)
    # The caps are still tuned during the proof, so the truth is a mean over where they were.
    traces = [
        run(scenario, config, steps.stop, fixed(part.mean(axis=0)))
        for part in np.array_split(np.array(tuned_w), min(3, len(tuned_w)))
    ]
    speed = np.mean([trace.speed_change(base, steps) for trace in traces])
    energy = np.mean([trace.energy_change(base, steps) for trace in traces])
    truths = {"speed": speed, "power": (1 + energy) * (1 + speed) - 1, "energy": energy}
    return [
        *(proof[key]["low"] <= truth <= proof[key]["high"] for key, truth in truths.items()),
        *((proof[key]["high"] - proof[key]["low"]) / 2 for key in truths),
    ]


def main(first_seed: int = FIRST_SEED, proofs: int = PROOFS) -> None:
    rows = []
    for cause in EVENTS:
        found = in_parallel(first_straggler, [(cause, first_seed + n) for n in range(CASES)])
        rows.append([cause, CASES, f"{found.count((CULPRIT, cause)) / CASES:.1%}"])
    seeds = range(first_seed, first_seed + BALANCED)
    found = in_parallel(first_straggler, itertools.product([None], seeds))
    rows.append(["none", BALANCED, f"{found.count(None) / BALANCED:.1%}"])
    table("Diagnosis, simulated", ("True cause", "Cases", "Right GPU and cause"), rows)

    means = np.mean(in_parallel(covered, range(first_seed, first_seed + proofs)), axis=0)
    table(
        f"Proof, simulated, {proofs} runs",
        ("Change in", "Interval covers the truth", "Mean half-width"),
        [
            [name, f"{means[i]:.1%}", f"{means[3 + i]:.2%}"]
            for i, name in enumerate(("speed", "power", "energy"))
        ],
    )
