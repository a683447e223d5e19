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
import ray.train.torch
import torch

from raypower import actors
from raypower.agent.actor import start_agent
from raypower.cluster import messages as first_names
from raypower.config import Config
from raypower.devices.simulated import SimulatedGpu, occupy
from raypower.keeper.folder import simulated_folder
from raypower.keeper.process import current_process
from raypower.probe import manual
from raypower.probe.identity import gpu_id
from raypower.probe.probe import Probe
from raypower.probe.timeline import Timing
from raypower.protocol.ids import NodeKey, attempt_id
from raypower.protocol.messages import Batch, JobSpec, Receipt, Step, Worker, pack, unpack
from raypower.train.sender import Sender
from raypower.train.simulated_pace import SimulatedPace

log = logging.getLogger("raypower")

_START_WAIT_S = 60.0
_END_WAIT_S = 10.0

_simulated_gpu: SimulatedGpu | None = None


def simulated_gpu() -> SimulatedGpu | None:
    """The calling worker's simulated GPU, if its job asked for them."""
    return _simulated_gpu


def wrap_loop(loop: Callable[..., Any], job: JobSpec) -> Callable[..., Any]:
    """The same loop under raypower. Ray counts its parameters, so it keeps its signature."""
    # Ray pickles the loop. It names only what every release has, so any worker can load it.
    packed_job = pack(job)

    @functools.wraps(loop)
    def attached_loop(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            _begin(first_names.unpack(packed_job, first_names.JobSpec), stack)
            return loop(*args, **kwargs)

    return attached_loop


def _begin(job: JobSpec, stack: ExitStack) -> None:
    try:
        problem = _join(job, stack)
    except Exception as error:
        problem = actors.cause_of(error)
        log.warning("raypower: training goes on without it, as it could not start: %s", problem)
    if (
        problem
        and job.settings.get("require_control")
        and job.settings.get("mode", "observe") != "observe"
    ):
        raise RuntimeError(
            f"raypower cannot control the caps, and require_control is set: {problem}"
        )


def _join(job: JobSpec, stack: ExitStack) -> str | None:
    """Start to measure, and wait for control if it is wanted. Returns why there is none."""
    config = Config(**job.settings)
    context = ray.train.get_context()
    node_id = ray.get_runtime_context().get_node_id()
    device = ray.train.torch.get_device()
    pace = None
    if config.devices == "simulated":
        gpu = _occupy_simulated_gpu(node_id, stack)
        device_id: str | None = gpu.id
        pace = SimulatedPace(gpu, gpu.twin())
    else:
        device_id = gpu_id(device) if device.type == "cuda" else None
    worker = Worker(
        job=job,
        attempt=_attempt_id(job),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        process=current_process(),
        device=device_id,
    )
    key = str(NodeKey(node_id, is_simulated=config.devices == "simulated"))
    agent = actors.Link(functools.partial(start_agent, key))

    def post(batch: Batch) -> Receipt:
        return unpack(agent.call("post", pack(batch)), Receipt)

    sender = Sender(worker, post)
    if 0 < ray.get_runtime_context().get_assigned_resources().get("GPU", 1) < 1:
        sender.give_up("it has only a part of a GPU, whose cap would bind other jobs too")
    sender.start()
    stack.callback(sender.close, _END_WAIT_S)
    on_gpu = device if torch.cuda.is_available() else torch.device("cpu")
    probe = Probe(lambda timing: sender.put(_as_step(timing)), sender.give_up, on_gpu, paced=pace)
    manual.probe = stack.enter_context(probe)
    stack.callback(setattr, manual, "probe", None)
    if config.mode == "observe" or sender.problem:
        return sender.problem
    verdict = sender.wait_for_verdict(_START_WAIT_S)
    if verdict:
        return verdict.problem
    cause = sender.failure or "the coordinator, a keeper or another rank did not answer"
    sender.give_up(f"no control after {_START_WAIT_S:g} s: {cause}")
    log.warning("raypower: only observing: %s", sender.problem)
    return sender.problem


def _as_step(timing: Timing) -> Step:
    return Step(
        number=timing.number,
        start_s=timing.start_s,
        step_s=timing.step_s,
        marks_s=timing.marks_s,
        phases_s=timing.phases_s,
        blindness=timing.blindness.value if timing.blindness else None,
        work=timing.work,
    )


def _attempt_id(job: JobSpec) -> str:
    """The same in all workers of one group, and different in the next, with no collective."""
    group = (ray.get_runtime_context().get_placement_group_id(), os.environ.get("MASTER_PORT"))
    return attempt_id(job.id, hashlib.sha256(repr(group).encode()).hexdigest()[:8])


def _occupy_simulated_gpu(node_id: str, stack: ExitStack) -> SimulatedGpu:
    global _simulated_gpu
    occupied = occupy(simulated_folder(node_id), node_id, actors.node_index(node_id))
    _simulated_gpu = stack.enter_context(occupied)
    return _simulated_gpu
