"""SIGKILL for each part in turn, with caps moved."""

import signal
import time
from contextlib import contextmanager

import pytest

from tests.builders import eventually

pytestmark = [pytest.mark.ray, pytest.mark.slow]

RESTORE_S = 10


@contextmanager
def capped(ray, name, stop):
    with ray.start(*ray.command("until", name, stop, "gpu-realloc", 1200)) as driver:
        eventually(lambda: ray.named(name).get("step"), timeout_s=120)
        assert sum(ray.caps_w()) <= 1200
        yield driver


def test_caps_hold_and_control_resumes_after_any_of_raypowers_own_dies(ray, tmp_path):
    with capped(ray, "own", tmp_path / "stop") as driver:
        budget_w = 1200
        for part in ("raypower.keeper", "ray::NodeAgent", "ray::Coordinator"):
            victims, step = ray.processes(part), ray.named("own")["step"]
            assert victims
            for victim in victims:
                victim.kill()

            def has_trained_on(step=step, budget_w=budget_w):
                assert sum(ray.caps_w()) <= budget_w
                return (ray.named("own").get("step") or 0) > step + 30

            eventually(has_trained_on, timeout_s=90)
            ray.cli("budget", "job:own", budget_w := budget_w - 100)
            assert sum(ray.caps_w()) <= budget_w
        (tmp_path / "stop").touch()
        assert driver.wait(60) == 0
    assert eventually(lambda: ray.caps_w() == [700, 700], RESTORE_S)


def test_restore_across_the_cluster_leaves_the_job_training_at_the_caps_found(ray, tmp_path):
    with capped(ray, "off", tmp_path / "stop") as driver:
        assert ray.cli("restore", "--cluster", "--address", ray.cluster.dashboard_url)["restored"]
        assert eventually(lambda: ray.caps_w() == [700, 700], RESTORE_S)
        assert len(ray.cli("doctor", "--cluster")["nodes"]) == 2
        assert (ray.named("off")["phase"], ray.caps_w()) == ("observing", [700, 700])
        (tmp_path / "stop").touch()
        assert driver.wait(60) == 0


def test_the_coordinator_has_caps_restored_after_the_driver_agents_and_keepers_die(ray, tmp_path):
    with capped(ray, "modèle", tmp_path / "stop") as driver:
        wanted = {"ray_raypower_job_running", "ray_raypower_budget_pending"}
        assert eventually(lambda: wanted <= set(ray.drive("scrape", "mod%C3%A8le")), 90)
        parts = ("raypower.keeper", "ray::NodeAgent", "ray::RayTrainWorker")
        victims = [driver, *(process for part in parts for process in ray.processes(part))]
        # All stop before any dies, so that none can start another again.
        for victim in victims:
            victim.suspend()
        for victim in victims:
            victim.kill()
        killed_s = time.monotonic()
        assert sum(ray.caps_w()) <= 1200
        assert eventually(lambda: ray.caps_w() == [700, 700], 60)
        print(f"the caps were back after {time.monotonic() - killed_s:.1f} s")


@pytest.mark.parametrize("victim", ["ctrl-c", "driver", "ray::RayTrainWorker", "raylet/raylet"])
def test_caps_are_as_found_soon_after_the_job_dies(ray, tmp_path, victim):
    with capped(ray, victim, tmp_path / "stop") as driver:
        workers = ray.processes("ray::RayTrainWorker")
        if victim in ("ctrl-c", "driver"):
            driver.send_signal(signal.SIGINT if victim == "ctrl-c" else signal.SIGKILL)
        else:
            ray.processes(victim)[-1].kill()
        eventually(lambda: not all(w in ray.processes("ray::RayTrainWorker") for w in workers), 60)
        assert eventually(lambda: ray.caps_w() == [700, 700], RESTORE_S)
