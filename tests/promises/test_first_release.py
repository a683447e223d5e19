"""Ray pickles code by name, so mixed releases work only while these names are found."""

import pickletools
import subprocess
import sys
from pkgutil import resolve_name

import pytest
from ray import cloudpickle

from raypower.actor_shells import agent_shell, coordinator_shell
from raypower.protocol.messages import JobSpec
from raypower.train.worker import wrap_loop

COORDINATOR_METHODS = (
    "state heartbeat announce command _do_chores _take_census _tick _summon _publish _export _leave"
)
AGENT_METHODS = "post summon _beat _measure_cpu_use _send _ask_keeper _ask_simulated"
SENT_BY_THE_FIRST_RELEASE = [
    *(f"cluster.coordinator:Coordinator.{name}" for name in COORDINATOR_METHODS.split()),
    *(f"cluster.agent:NodeAgent.{name}" for name in AGENT_METHODS.split()),
    "cluster.coordinator:start_coordinator",
    "cluster.coordinator:replace_coordinator",
    "cluster.coordinator:examine_cluster",
    "cluster.messages:JobSpec",
    "keeper.doctor:examine_node",
    "keeper.restore:restore_node",
    "train.worker:_begin",
]


@pytest.mark.parametrize("name", SENT_BY_THE_FIRST_RELEASE)
def test_a_name_that_the_first_release_sends_is_found(name):
    assert callable(resolve_name(f"raypower.{name}"))


def test_an_attached_loop_names_only_modules_that_the_first_release_has():
    loop = wrap_loop(print, JobSpec(id="j", name="j", settings={}, started_s=0))
    texts = {text for _, text, _ in pickletools.genops(cloudpickle.dumps(loop))}
    modules = {text for text in texts if isinstance(text, str) and text.startswith("raypower.")}
    assert modules == {"raypower.cluster.messages", "raypower.train", "raypower.train.worker"}


@pytest.mark.parametrize("shell", [coordinator_shell, agent_shell])
def test_a_caller_can_load_an_actors_class_whichever_raypower_it_has(shell):
    load = "import pickle, sys; sys.modules['raypower'] = None; pickle.load(sys.stdin.buffer)"
    loaded = subprocess.run([sys.executable, "-c", load], input=cloudpickle.dumps(shell()))
    assert loaded.returncode == 0
