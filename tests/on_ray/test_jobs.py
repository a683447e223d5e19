"""Whole jobs on a real Ray cluster, in an order that begins with no coordinator."""

import json
import shutil
import signal

import pytest

from tests.builders import eventually
from tests.on_ray.conftest import ROOT

pytestmark = pytest.mark.ray


def submit(ray, folder, name, steps):
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    (folder / "power.yaml").write_text(
        f"name: {name}\nmode: gpu-red\npolicy: lit-silicon\nwarmup_steps: 0\nsample_every: 1\n"
    )
    entry = f"python jobs/train_ddp.py --config power.yaml --simulated --workers 2 --steps {steps}"
    ray.job(
        "submit",
        "--no-wait",
        "--submission-id",
        name,
        "--working-dir",
        folder,
        "--",
        *entry.split(),
    )


def test_two_tune_trials_share_a_coordinator_that_outlives_the_first(ray):
    result = ray.drive("tune")
    assert result["before"] is None
    assert len(set(result["ids"])) == 1
    assert [(job["name"], job["phase"]) for job in result["jobs"]] == [
        ("first", "finished"),
        ("second", "finished"),
    ]


def test_a_submitted_job_can_be_queried_ends_as_found_and_has_the_same_loss(ray, tmp_path):
    submit(ray, tmp_path, "whole", steps=100)
    seen = ray.drive("query", "whole")
    job = seen["state"]["jobs"][-1]
    assert not seen["imported"]
    assert (seen["state"]["schema"], job["simulated"]) == (1, True)
    assert len({gpu["node"] for gpu in job["gpus"]}) == 2
    assert eventually(lambda: min(ray.caps_w()) < 700)

    logs = ray.job("logs", "--follow", "whole").stdout
    assert ray.caps_w() == [700, 700]
    assert f"last loss (simulated GPUs): {ray.drive('fit', 'plain')['value']!r}" in logs


def test_status_shows_a_running_job_and_ray_job_stop_leaves_caps_as_found(ray, tmp_path):
    submit(ray, tmp_path, "stopped", steps=10_000)
    eventually(lambda: min(ray.caps_w(), default=700) < 700, timeout_s=200)
    table = ray.run("raypower", "status").stdout
    assert "gpu-red, balancing, on simulated GPUs" in table
    assert "leads it by" in table
    assert json.loads(ray.run("raypower", "status", "--json").stdout)["jobs"][-1]["step"] > 0

    ray.job("stop", "stopped")
    assert eventually(lambda: ray.caps_w() == [700, 700])


def test_ctrl_c_in_fit_leaves_caps_as_found(ray):
    arguments = ("--config", "configs/gpu-red.yaml", "--simulated", "--workers", 2)
    with ray.start("python", "jobs/train_ddp.py", *arguments, "--steps", 10_000) as driver:
        eventually(lambda: min(ray.caps_w(), default=700) < 700, timeout_s=200)
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    assert eventually(lambda: ray.caps_w() == [700, 700])


def test_control_resumes_after_a_restart_and_an_exception_leaves_caps_as_found(ray):
    result = ray.drive("fit", "fail")
    assert "failed while capped" in result["error"]
    assert (result["jobs"][-1]["phase"], result["jobs"][-1]["restarts"]) == ("failed", 1)
    assert eventually(lambda: ray.caps_w() == [700, 700])


def test_observe_names_the_slow_rank_of_a_cpu_only_job(ray):
    job = ray.drive("fit", "observe")["jobs"][-1]
    assert (job["mode"], job["simulated"], job["straggler"]) == ("observe", False, 1)
    assert [gpu["cap_w"] for gpu in job["gpus"]] == [None, None]


def test_without_control_a_job_trains_on_and_says_why(ray):
    job = ray.drive("fit", "no-gpu")["jobs"][-1]
    assert (job["phase"], job["straggler"]) == ("finished", 1)
    assert job["warnings"][0].startswith("no caps are controlled")


def test_require_control_fails_before_the_first_step(ray):
    result = ray.drive("fit", "required")
    assert "require_control is set" in result["error"]
    assert result["jobs"][-1]["step"] is None
