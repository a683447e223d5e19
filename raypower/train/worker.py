"""What runs around the user's loop, in each worker."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
import ray.train

from raypower.cluster import actors
from raypower.cluster.agent import start_agent
from raypower.cluster.messages import JobSpec, Worker
from raypower.devices.simulated import SimulatedGpu, occupy
from raypower.keeper.folder import node_folder
from raypower.keeper.process import Process
from raypower.train.probe import Probe
from raypower.train.sender import Sender

log = logging.getLogger("raypower")

_START_WAIT_S = 60.0
_END_WAIT_S = 10.0
_NO_BACK_END = (
    'this release can cap only simulated GPUs; use mode="observe", or devices="simulated" to try it'
)

_simulated_gpu: SimulatedGpu | None = None


def simulated_gpu() -> SimulatedGpu | None:
    """The calling worker's simulated GPU, if its job asked for them."""
    return _simulated_gpu


def wrap_loop(loop: Callable[..., Any], job: JobSpec) -> Callable[..., Any]:
    """The same loop under raypower. Ray counts its parameters, so it keeps its signature."""

    @functools.wraps(loop)
    def attached_loop(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            _begin(job, stack)
            return loop(*args, **kwargs)

    return attached_loop


def _begin(job: JobSpec, stack: ExitStack) -> None:
    try:
        problem = _join(job, stack)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        log.warning("raypower: training goes on without it, as it could not start: %s", problem)
    if problem and job.config.require_control and job.config.mode != "observe":
        raise RuntimeError(
            f"raypower cannot control the caps, and require_control is set: {problem}"
        )


def _join(job: JobSpec, stack: ExitStack) -> str | None:
    """Start to measure, and wait for control if it is wanted. Returns why there is none."""
    context = ray.train.get_context()
    device = None
    if job.config.devices == "simulated":
        device = _occupy_simulated_gpu(stack)
    worker = Worker(
        job=job,
        attempt=_attempt_id(job),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        process=Process.of(os.getpid()),
        device=device,
    )
    sender = Sender(worker, functools.partial(actors.Link(start_agent).call, "post"))
    wants_control = job.config.mode != "observe"
    if wants_control and device is None:
        sender.give_up(_NO_BACK_END)
    sender.start()
    stack.callback(sender.close, _END_WAIT_S)
    stack.enter_context(Probe(sender.put, sender.give_up))
    if not wants_control or sender.problem:
        return sender.problem
    if verdict := sender.wait_for_verdict(_START_WAIT_S):
        return verdict.problem
    cause = sender.failure or "the coordinator, a keeper or another rank did not answer"
    sender.give_up(f"no control after {_START_WAIT_S:g} s: {cause}")
    log.warning("raypower: only observing: %s", sender.problem)
    return sender.problem


def _attempt_id(job: JobSpec) -> str:
    """The same in all workers of one group, and different in the next, with no collective."""
    group = (ray.get_runtime_context().get_placement_group_id(), os.environ.get("MASTER_PORT"))
    return f"{job.id}/{hashlib.sha256(repr(group).encode()).hexdigest()[:8]}"


def _occupy_simulated_gpu(stack: ExitStack) -> str:
    global _simulated_gpu
    node_id = ray.get_runtime_context().get_node_id()
    node_index = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"]).index(node_id)
    _simulated_gpu = stack.enter_context(occupy(node_folder(node_id), node_id, node_index))
    return _simulated_gpu.id
