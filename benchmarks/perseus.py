"""`python -m benchmarks.perseus DATA`: the pipeline model against real runs with a cap per stage.

docs/simulator.md says what the folder DATA must hold.
"""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import table
from raypower.config import Config
from raypower.sim.parts import PARTS, Curve
from raypower.sim.pipeline import Pipeline
from raypower.sim.run import Fixed, run
from raypower.sim.scenario import Scenario

STAGES = 4
CAPS = [f"power_limit_{stage}" for stage in range(STAGES)]
TOP_W = 300.0
# The data name the heaviest stage, and do not give the others' loads.
LOADS = np.array(list(itertools.product(np.linspace(0.7, 1, 16), repeat=STAGES - 1))).T
STEPS = 30
BANDS = {"225 W or more": (225, TOP_W), "200 W": (200, 200), "150 or 175 W": (150, 175)}


def fitted_loads(curve: Curve, runs: pd.DataFrame, base_s: float) -> np.ndarray:
    microbatches = runs.num_microbatches.iloc[0]
    loads = np.insert(LOADS, runs.heaviest_stage.iloc[0], 1.0, axis=0)
    pipeline = Pipeline("1f1b", STAGES, microbatches, send_s=0.0)
    lengths = np.ones((microbatches, loads.shape[1]))
    top_s = pipeline.time_s(loads, lengths)
    squares = np.zeros(loads.shape[1])
    for _, real in runs.iterrows():
        speed = curve.speed_at(real[CAPS].to_numpy(float))
        time_s = pipeline.time_s(loads / speed[:, None], lengths)
        squares += np.log(time_s / top_s * base_s / real.time) ** 2
    return loads[:, squares.argmin()]


def simulated(job: Scenario, caps_w: np.ndarray) -> np.ndarray:
    """A step's time and energy."""
    trace = run(job, Config(), STEPS, lambda *_: Fixed(caps_w))
    return np.array([trace.step_s[-1], trace.step_s[-1] * trace.power_w[-1]])


def modelled(equal: pd.DataFrame, others: pd.DataFrame) -> Scenario:
    """The curve comes from the runs with equal caps, and the loads from the `others`.

    A GPU is taken to draw its cap while it computes, so no energy is fitted.
    """
    caps_w = equal[CAPS[0]].to_numpy(float)
    speed = 1 / equal.time.to_numpy()
    curve = Curve.measured(caps_w, speed, caps_w)
    return Scenario(
        part=replace(PARTS["a100"], max_w=TOP_W, curve=curve),
        gpus=STAGES,
        stages=STAGES,
        microbatches=int(equal.num_microbatches.iloc[0]),
        stage_loads=tuple(fitted_loads(curve, others, equal.time.min())),
        spread=0.0,
        jitter=0.0,
        step_s=equal.time.min(),
    )


def errors(equal: pd.DataFrame, runs: pd.DataFrame, held_out: int) -> np.ndarray:
    """In the changes of time and energy against the highest caps, for a run that is not fitted."""
    job = modelled(equal, runs.drop(held_out))
    real = runs.loc[held_out]
    top = equal.iloc[-1]
    expected = simulated(job, real[CAPS].to_numpy(float)) / simulated(job, np.full(STAGES, TOP_W))
    return expected - np.array([real.time / top.time, real.energy / top.energy])


def main(data: Path) -> None:
    equal_runs, stage_runs = (
        pd.read_csv(data / f"curves/perseus/A100_zeus_{name}.csv") for name in ("global", "local")
    )
    found = []
    job_columns = ["model_name", "partition_method"]
    for job, equal in equal_runs.groupby(job_columns):
        runs = stage_runs.groupby(job_columns).get_group(job)
        for index, real in runs.iterrows():
            found.append([real[CAPS].min(), *errors(equal.sort_values(CAPS[0]), runs, index)])
    lowest_w, *columns = np.array(found).T
    rows = []
    for band, (low_w, high_w) in BANDS.items():
        within = (low_w <= lowest_w) & (lowest_w <= high_w)
        points = [100 * np.abs(column[within]) for column in columns]
        rows.append([band, within.sum(), *(f"{p.mean():.1f} / {p.max():.1f}" for p in points)])
    table(
        "The model's error in points, mean / worst, replayed",
        ("Lowest cap", "Runs", "Slowdown", "Energy"),
        rows,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
