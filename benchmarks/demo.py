"""The demo, several times in a row. It is timed, so it needs an idle machine."""

import time

from benchmarks.common import table
from raypower.demo.run import run_demo

MODES = (*["gpu-red"] * 5, "gpu-realloc")


def main() -> None:
    rows = []
    for mode in MODES:
        began_s = time.monotonic()
        result = run_demo(mode, lambda _state: None)
        changes = [
            "{:+.2%} ({:+.2%} to {:+.2%})".format(
                result[f"{name}_change"], *result[f"{name}_interval"]
            )
            for name in ("power", "throughput")
        ]
        rows.append([f"`{mode}`", *changes, f"{time.monotonic() - began_s:.0f} s"])
    table(
        "The demo on simulated GPUs, with 95% intervals", ("Mode", "Power", "Speed", "Takes"), rows
    )
