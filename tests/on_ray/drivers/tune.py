"""Two overlapping Tune trials. The first starts the coordinator, and ends before the second."""

import json
import time

import ray
import ray.train.torch
import ray.tune

import raypower


def coordinator_id():
    return ray.get_actor("coordinator", namespace="raypower")._actor_id.hex()


def wait_for(name, *phases):
    while not any(j["name"] == name and j["phase"] in phases for j in raypower.state()["jobs"]):
        time.sleep(0.5)


def loop(settings):
    if settings["name"] == "first":
        wait_for("second", "observing")
    else:
        wait_for("first", "finished")
        # Long enough for Tune to remove the first trial's placement group.
        time.sleep(5)


def trial(settings):
    if settings["name"] == "second":
        wait_for("first", "starting", "observing")
    scaling = ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": 0.4})
    trainer = ray.train.torch.TorchTrainer(loop, train_loop_config=settings, scaling_config=scaling)
    raypower.attach(trainer, name=settings["name"]).fit()
    return {"coordinator": coordinator_id()}


ray.init()
before = raypower.state()["coordinator"]
results = ray.tune.Tuner(
    ray.tune.with_resources(trial, {"cpu": 0.1}),
    param_space={"name": ray.tune.grid_search(["first", "second"])},
).fit()
ids = [result.metrics["coordinator"] for result in results] + [coordinator_id()]
print("RESULT", json.dumps({"before": before, "ids": ids, "jobs": raypower.state()["jobs"]}))
