"""`python -m benchmarks.calibration DATA`: the presets against the public measurements.

docs/simulator.md says what the folder DATA must hold.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import table
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.parts import PARTS
from raypower.sim.scenario import Scenario


def sweeps(data: Path) -> dict[str, tuple[pd.Series, pd.Series]]:
    """For each part, speed and draw by cap. Several workloads count by their median."""
    h100 = pd.read_csv(data / "curves/h100_cap_sweeps.csv").set_index("cap_w")
    a100 = pd.read_csv(data / "curves/emerald_a100/dvfs_sweep.csv")
    a100 = a100[a100.Workload.str.startswith("pt_")].groupby("GPU power cap")
    v100 = pd.read_csv(data / "curves/zeus_nsdi23/summary_power_v100.csv")
    workload = ["dataset", "network", "batch_size", "optimizer"]
    times_s, draws_w = (
        v100.pivot_table(key, workload, "power_limit")
        for key in ("time_per_epoch", "average_power")
    )
    capped = draws_w[250] >= 225
    return {
        "h100": (h100[h100.workload.str.startswith("llama")].throughput, h100.draw_w.dropna()),
        "a100": (a100["normalized throughput"].median(), a100["power per GPU"].median()),
        "v100": (
            (1 / times_s[capped]).mul(times_s[capped][250], axis=0).median(),
            draws_w[capped].median(),
        ),
    }


def spread(time_s: np.ndarray) -> list[str]:
    """`time_s` is `[node, gpu]`."""
    ratios = np.percentile(time_s.max(axis=1) / time_s.min(axis=1), [50, 90])
    return [f"{time_s.std() / time_s.mean():.1%}", *(f"{ratio:.3f}" for ratio in ratios)]


def main(data: Path) -> None:
    rows = []
    for name, (speed, draw_w) in sweeps(data).items():
        curve = PARTS[name].curve
        errors = (
            curve.speed_at(speed.index.to_numpy(float)) / (speed / speed.iloc[-1]) - 1,
            curve.draw_at_w(draw_w.index.to_numpy(float)) / draw_w - 1,
        )
        rows.append(
            [name, *(f"{np.sqrt((e**2).mean()):.1%} / {e.abs().max():.1%}" for e in errors)]
        )
    table("Error against the sweeps, root mean square / worst", ("Part", "Speed", "Draw"), rows)
    fleet = SimulatedCluster(Scenario(part=PARTS["v100"], gpus=40_000, gpus_per_node=4)).fleet
    speed = fleet.settled(np.full(40_000, 250.0))[0].speed
    table(
        "V100s in nodes of four, simulated",
        ("Variation of time", "Slowest over fastest, median", "p90"),
        [spread(1 / speed.reshape(-1, 4))],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
