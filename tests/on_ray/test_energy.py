"""The energy history on real Ray, judged by the simulated GPUs' own counters."""

import pytest

from raypower.demo.local_cluster import local_cluster
from tests.builders import eventually
from tests.on_ray.conftest import Ray

pytestmark = [pytest.mark.ray, pytest.mark.slow]

J_PER_KWH = 3.6e6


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
            return budget["power_w"] > 800 and ray.processes("ray::NodeAgent")

        with ray.start(*ray.command("other_work", tmp_path / "enough")) as other:
            eventually(draws_now, 60)
            (tmp_path / "enough").touch()
            assert other.wait(30) == 0

        with ray.start(*ray.command("until", "llama", tmp_path / "stop", "gpu-red", 0)) as job:
            eventually(lambda: (ray.named("llama").get("step") or 0) > 20, 120)
            for name in ("ray::Coordinator", "ray::NodeAgent"):
                step = ray.named("llama").get("step") or 0
                ray.processes(name)[0].kill()
                eventually(lambda: (ray.named("llama").get("step") or 0) > step + 40, 120)  # noqa: B023
            gauges = eventually(lambda: ray.drive("scrape", 'team="speech"'), 60)
            assert "ray_raypower_job_energy_joules_total" in gauges
            (tmp_path / "stop").touch()
            assert job.wait(90) == 0

        by_team = ray.cli("energy", "--by", "team", "--address", cluster.dashboard_url)
        teams = {row["team"]: row["energy_kwh"] for row in by_team["rows"]}
        assert teams.keys() == {"speech", "(idle)", "(unmanaged)"}
        assert max(teams, key=teams.get) == "speech"
        ray.cli("down", "--force")
        counted_j = sum(gpu.telemetry().energy_j for gpu in cluster.simulated_gpus())
        found = ray.cli("energy")
        recorded_j = found["energy_kwh"] * J_PER_KWH
        print(f"the history has {recorded_j:.0f} J, and the counters {counted_j:.0f} J")
        # The counters run on for the seconds that `down` takes.
        assert 0.96 * counted_j < recorded_j < 1.005 * counted_j
        assert found["simulated"]
        assert ray.cli("status")["coordinator"] is None
        assert (tmp_path / "volume/history.sqlite").exists()
