"""The keeper service's cost, with 8 stand-in GPUs whose calls block for 15 ms each."""

import tempfile
import time
from pathlib import Path

from benchmarks.common import table
from raypower.protocol.grants import HEARTBEAT_S
from tests import stand_ins
from tests.builders import eventually
from tests.service import Service

GPUS, BEATS = 8, 20


def time_restore(keeper: Service, gpus: stand_ins.Gpus) -> float:
    keeper.worker.kill()
    began_s = time.monotonic()
    eventually(lambda: gpus.caps() == [700_000] * GPUS)
    return time.monotonic() - began_s


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder, names = Path(name), [f"GPU-{gpu}" for gpu in range(GPUS)]
        gpus = stand_ins.Gpus(folder / "gpus", stand_ins.build_nvml(folder), [700_000] * GPUS)
        for gpu in range(GPUS):
            gpus.set(gpu, delay_us=15_000)
        with Service(folder, gpus.env).run() as keeper:
            keeper.claim(*names)
            began_s, used_s = time.monotonic(), sum(keeper.process.cpu_times()[:2])
            for beat in range(BEATS):
                # Every cap moves on every fifth heartbeat.
                keeper.grant(dict.fromkeys(names, 500 + beat // 5))
                time.sleep(HEARTBEAT_S)
            share = (sum(keeper.process.cpu_times()[:2]) - used_s) / (time.monotonic() - began_s)
            size_mb = keeper.process.memory_info().rss / 1e6
            restore_s = time_restore(keeper, gpus)
        with Service(folder / "slow", gpus.env).run() as keeper:
            keeper.claim(*names)
            keeper.grant(dict.fromkeys(names, 500))
            for gpu in range(GPUS):
                gpus.set(gpu, delay_us=500_000)
            slow_restore_s = time_restore(keeper, gpus)
    table(
        "Measured, on the NVML stand-in",
        (
            "Resident memory",
            "Share of a core",
            "Worker's death to last restore",
            "With 500 ms calls",
        ),
        [[f"{size_mb:.0f} MB", f"{share:.2%}", f"{restore_s:.1f} s", f"{slow_restore_s:.1f} s"]],
    )
