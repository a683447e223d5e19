"""The energy history on real Ray, judged by the simulated GPUs' own counters."""

import json

import pytest

from raypower.demo.local_cluster import local_cluster
from raypower.sim.demo_gpu import PART
from tests.builders import eventually
from tests.on_ray.conftest import Ray

pytestmark = [pytest.mark.ray, pytest.mark.slow]

J_PER_KWH = 3.6e6
IDLE_W = PART.waiting_w


@pytest.mark.timeout(400)
def test_it_counts_a_job_other_work_and_idle_time_through_kills_and_outlives_the_coordinator(
    tmp_path,
):
    config = tmp_path / "cluster.yaml"
    config.write_text(f"devices: simulated\nbudget_w: 3 kW\nstate_dir: {tmp_path / 'volume'}\n")
    with local_cluster(nodes=[{}, {}], cpus_per_node=1, dashboard=True) as cluster:
        ray = Ray(cluster)
        ray.cli("up", config, "--wait", 90)
        eventually(lambda: not ray.processes("ray::NodeAgent"), 60)
        assert ray.cli("budget")["budgets"][0]["power_age_s"] > 10

        def draws_now():
            budget = ray.cli("budget")["budgets"][0]
            return (budget["power_w"] or 0) > 800 and ray.processes("ray::NodeAgent")

        with ray.start(*ray.command("other_work", tmp_path / "enough")) as other:
            eventually(draws_now, 60)
            (tmp_path / "enough").touch()
            assert other.wait(30) == 0

        with ray.start(*ray.command("until", "llama", tmp_path / "stop", "gpu-red", 0)) as job:
            eventually(lambda: (ray.named("llama").get("step") or 0) > 20, 120)
            for name in ("ray::Coordinator", "ray::NodeAgent"):
                step = ray.named("llama").get("step") or 0
                ray.processes(name)[0].kill()
                eventually(lambda: (ray.named("llama").get("step") or 0) > step + 25, 120)  # noqa: B023
            gauges = eventually(lambda: ray.drive("scrape", 'team="speech"'), 60)
            assert "ray_raypower_job_energy_joules_total" in gauges
            (tmp_path / "stop").touch()
            assert job.wait(90) == 0

        ask = "import json, raypower; print(json.dumps(raypower.energy(by='team')))"
        printed = ray.run("env", f"RAY_ADDRESS={cluster.dashboard_url}", "python", "-c", ask).stdout
        by_team = json.loads(printed)
        teams = {row["team"]: row["energy_kwh"] for row in by_team["rows"]}
        assert teams.keys() == {"speech", "(idle)", "(unmanaged)"}
        record = eventually(lambda: ray.named("llama")["record"])
        on_record_kwh = ray.cli("report", record, "-o", tmp_path / "page.html")["energy_kwh"]
        # The record lacks the time for which the coordinator was away.
        assert 0.5 * teams["speech"] < on_record_kwh < 1.02 * teams["speech"]
        ray.cli("down", "--force")
        counters_j = [gpu.telemetry().energy_j for gpu in cluster.simulated_gpus()]
        found = ray.cli("energy")
        # The counters also ran, idle, while `up` and `down` did. One GPU was idle all along.
        outside_s = len(counters_j) * min(counters_j) / IDLE_W - found["gpu_hours"] * 3600
        counted_j = sum(counters_j) - outside_s * IDLE_W
        recorded_j = found["energy_kwh"] * J_PER_KWH
        print(f"{recorded_j:.0f} J of {counted_j:.0f} J, and {outside_s:.0f} s outside")
        assert 0 < outside_s < len(counters_j) * 60
        assert recorded_j == pytest.approx(counted_j, rel=0.01)
        assert found["simulated"]
        assert ray.cli("status")["coordinator"] is None
        assert (tmp_path / "volume/history.sqlite").exists()
