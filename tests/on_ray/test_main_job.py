"""Jobs as people have them, on real Ray. `benchmarks/main_job.py` measures what they gain."""

from pathlib import Path

import pytest

from raypower.report.record import read_record
from tests.on_ray.main_job import train

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("stack", "mode"), [("DDP", "gpu-realloc"), ("DeepSpeed ZeRO-2", "gpu-red")]
)
def test_a_language_model_has_its_faster_gpu_cut_and_its_caps_back(ray, stack, mode):
    job = train(ray, stack, mode, steps=220, warmup_steps=30)
    assert (job["phase"], job["control"], job["step"]) == ("finished", "per-gpu", 220)
    assert "host" not in [straggler["cause"] for straggler in job["diagnosis"]["stragglers"]]
    record = read_record(Path(job["record"]))
    clocks_mhz = next(point.clock_mhz for point in record.points if not point.tuned and point.step)
    faster = clocks_mhz.index(max(clocks_mhz))
    moves_w = [change.caps_w for change in record.changes if change.caps_w]
    assert min(caps_w[faster] - caps_w[1 - faster] for caps_w in moves_w) < -10
    assert ray.caps_w() == [700, 700]


def test_a_loop_that_no_adapter_knows_gets_one_common_cap_and_an_energy_record(ray, tmp_path):
    job = ray.drive("unknown")["jobs"][-1]
    assert (job["phase"], job["control"], job["straggler"]) == ("finished", "uniform", None)
    moves_w = [
        change.caps_w for change in read_record(Path(job["record"])).changes if change.caps_w
    ]
    assert all(first_w == second_w for first_w, second_w in moves_w)
    assert min(moves_w)[0] < 680
    assert ray.cli("report", job["record"], "--output", tmp_path / "page.html")["energy_kwh"] > 0
    assert ray.caps_w() == [700, 700]
