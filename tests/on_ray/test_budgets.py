"""An administrator's budget on three nodes with two jobs, judged by the devices' own write log."""

import shutil
import time

import pytest

from raypower.demo.local_cluster import local_cluster
from tests.builders import eventually
from tests.on_ray.conftest import Ray

pytestmark = [pytest.mark.ray, pytest.mark.slow]

CONFIG = """
devices: simulated
budget_w: 3.6 kW
groups: {a: {budget_w: 2500}}
cap_others_on: all
forget_after_s: 5
"""
WORKING = {"resources": {"desk": 2}, "labels": {"rack": "a"}}


def highest_w(ray, since_s, until_s, nodes):
    """The highest sum of these nodes' caps after any write in that time."""
    logs = [p for n in nodes for p in ray.cluster.folder.glob(f"state/{n}/sim-*/*.writes")]
    writes = sorted(
        (*map(float, line.split()), p) for p in logs for line in p.read_text().splitlines()
    )
    caps_w, totals_w = dict.fromkeys(logs, 700.0), []
    for at_s, cap_w, path in writes:
        caps_w[path] = cap_w
        if since_s <= at_s <= until_s:
            totals_w.append(sum(caps_w.values()))
    return max(totals_w)


@pytest.mark.timeout(600)
def test_the_budget_holds_through_every_fault_and_the_jobs_finish(tmp_path):
    (config := tmp_path / "cluster.yaml").write_text(CONFIG)
    with local_cluster(nodes=[WORKING, WORKING, {}], cpus_per_node=2) as cluster:
        ray, stop = Ray(cluster), tmp_path / "stop"
        assert ray.cli("up", config, "--wait", 90)["budgets"][0]["gpus"] == 6
        up_s = time.monotonic()

        def train_on():
            for name in "ab":
                step = ray.named(name).get("step") or 0
                eventually(lambda: (ray.named(name).get("step") or 0) > step + 25, 120)  # noqa: B023

        with (
            ray.start(*ray.command("until", "a", stop, "gpu-realloc", 0, "desk")) as first,
            ray.start(*ray.command("until", "b", stop, "gpu-realloc", 0, "desk")) as second,
        ):
            train_on()
            ray.processes("ray::Coordinator")[0].kill()
            train_on()

            cut_s = time.monotonic()
            cut = ray.drive("cut", 2700)
            print(f"the cut was in force after {cut['seconds']:.1f} s")
            assert (cut["budgets"][0]["status"], sum(ray.caps_w()) <= 2700) == ("in-force", True)
            in_force_s = time.monotonic()
            train_on()
            ray.cli("up", "--replace")
            train_on()

            [agent, *_] = [
                p
                for p in ray.processes("ray::NodeAgent")
                if p.ppid() == ray.processes("raylet/raylet")[1].pid
            ]
            agent.suspend()
            [short] = ray.cli("budget", "cluster", 1500, "--wait", 3, check=False)["budgets"]
            assert (short["status"], short["shortfall_w"] > 0) == ("pending", True)
            agent.resume()
            ray.cli("budget", "cluster", 2700)
            train_on()

            removed_s = time.monotonic()
            ray.processes("raylet/raylet")[2].kill()
            eventually(lambda: ray.cli("budget")["budgets"][0]["gpus"] == 4, 90)
            eventually(lambda: sum(ray.caps_w()[:4]) > 2400)
            stop.touch()
            assert (first.wait(90), second.wait(90)) == (0, 0)

        assert highest_w(ray, up_s, cut_s, range(3)) <= 3600
        assert highest_w(ray, in_force_s, removed_s, range(3)) <= 2700
        assert highest_w(ray, up_s, time.monotonic(), range(2)) <= 2500
        assert "--force" in ray.run("raypower", "down", check=False).stderr
        assert ray.cli("down", "--force")["restored"]
        assert ray.caps_w()[:4] == [700] * 4
        assert ray.cli("status")["coordinator"] is None


def test_a_head_that_lost_its_budgets_lifts_none_unasked(tmp_path):
    (config := tmp_path / "cluster.yaml").write_text(CONFIG.replace("3.6 kW", "1 kW"))
    end = "import ray; ray.kill(ray.get_actor('coordinator', namespace='raypower'))"
    with local_cluster(nodes=[{}], cpus_per_node=1) as cluster:
        ray = Ray(cluster)
        ray.cli("up", config, "--wait", 90)
        eventually(lambda: not ray.processes("ray::NodeAgent"), 60)
        ray.run("python", "-c", end)
        assert ray.cli("doctor", "--cluster")["ok"]
        assert ray.cli("status")["coordinator"] is None
        shutil.rmtree(cluster.folder / "state/0/coordinator")
        (empty := tmp_path / "empty.yaml").touch()
        assert "run `raypower up CONFIG`" in ray.run("raypower", "up", empty, check=False).stderr
        assert "run `raypower up CONFIG`" in ray.run("raypower", "up", check=False).stderr
        assert "add --force" in ray.run("raypower", "down", check=False).stderr
        assert ray.caps_w() == [500, 500]
        assert ray.cli("down", "--force")["restored"]
        assert ray.caps_w() == [700, 700]
        assert ray.cli("up")["budgets"][0]["status"] == "no-limit"


def test_up_after_a_restore_is_in_force_only_once_the_caps_are_down_again(tmp_path):
    (config := tmp_path / "cluster.yaml").write_text(CONFIG.replace("3.6 kW", "2 kW"))
    (empty := tmp_path / "empty.yaml").write_text("# budget_w: 2 kW\n")
    with local_cluster(nodes=[{}, {}], cpus_per_node=1) as cluster:
        ray = Ray(cluster)
        ray.cli("up", config, "--wait", 90)
        refusal = ray.run("raypower", "up", empty, check=False)
        assert (refusal.returncode, "raypower down" in refusal.stderr) == (1, True)
        eventually(lambda: not ray.processes("ray::NodeAgent"), 60)
        assert ray.caps_w() == [500] * 4
        assert ray.cli("restore", "--cluster", "--force")["restored"]
        assert (ray.caps_w(), ray.cli("status")["coordinator"]["warnings"]) == ([700] * 4, [])
        budget = ray.cli("up", config, "--wait", 90)["budgets"][0]
        assert (budget["status"], ray.caps_w()) == ("in-force", [500] * 4)
        [log] = cluster.folder.glob("ray/session_latest/logs/raypower-changes.log")
        assert log.read_text().count("cluster: none -> 2000 W; cause: the command `up`") == 2
        assert "budgets have ended" in ray.run("raypower", "down", "--force").stderr
        assert "--state-dir FOLDER` on that node" in ray.run("raypower", "down").stderr
