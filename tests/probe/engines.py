"""`python -m tests.probe.engines FOLDER JOB...`: runs jobs on four gloo ranks.

It runs each of Megatron-Core's and DeepSpeed's jobs under the probe, and its first steps without.
A job yields the rank's parts of the model after each step.

Each run has new processes. Both frameworks keep a job's groups for good, and every gloo group
polls on a thread of its own. The ranks are forked, so the frameworks are imported only once.
"""

import itertools
import os
import pickle
import sys
import tempfile
from pathlib import Path
from types import FunctionType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

from raypower.probe.clocks import HostClock
from raypower.probe.probe import Probe
from tests.probe import engine_deepspeed, engine_megatron
from tests.probe.engine_loads import FIRST_STEPS, RANKS, STEPS, Loads
from tests.probe.own_time import SleepClock

JOBS = engine_megatron.JOBS | engine_deepspeed.JOBS
BY_DATA = "megatron dp4"
# By this step the probe has timed some. Results are compared there, which keeps the tests short.
COMPARED_STEP = FIRST_STEPS + 2
_FRAMEWORKS = ("megatron.", "deepspeed.", "torch.distributed.")


def count_collectives():
    """Those that this rank has launched so far, as gloo itself has counted them."""
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def fingerprint(parts):
    """Every bit of this rank's parameters. Under ZeRO-3 it has a slice of each."""
    parameters = (parameter for part in parts for parameter in part.parameters())
    own = (getattr(parameter, "ds_tensor", parameter).detach() for parameter in parameters)
    return b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in own)


def is_the_probes(thing):
    return type(thing) is FunctionType and str(thing.__module__).startswith("raypower")


def wrapped_names():
    """Those of the probe's functions in the frameworks' modules, classes and tables."""
    tables = [vars(module) for name, module in sys.modules.items() if name.startswith(_FRAMEWORKS)]
    things = [thing for table in tables for thing in table.values()]
    tables += [vars(kind) for kind in {thing for thing in things if issubclass(type(thing), type)}]
    tables += [table["_INSTRUCTION_MAP"] for table in tables if "_INSTRUCTION_MAP" in table]
    return {str(name) for table in tables for name, thing in table.items() if is_the_probes(thing)}


def compare(steps):
    """Trains up to the step at which the two runs are compared."""
    *_, parts = itertools.islice(steps, COMPARED_STEP)
    return SimpleNamespace(bits=fingerprint(parts), collectives=count_collectives())


def run_plain(job):
    Loads.is_timed = False
    return compare(JOBS[job]())


def run_probed(job):
    timings = []
    # Marks count from the step's start, which only the host's own clock can relate them to.
    clock = HostClock if job == BY_DATA else SleepClock
    with Probe(timings.append, sys.exit, torch.device("cpu"), lambda _: clock()):
        steps = JOBS[job]()
        seen = compare(steps)
        assert len(list(steps)) == STEPS - COMPARED_STEP
        seen.wrapped = wrapped_names()
    seen.left_wrapped = wrapped_names()
    seen.steps = timings
    return seen


def be_rank(rank, folder, run, job):
    os.environ["RANK"] = str(rank)
    os.environ["LOCAL_RANK"] = str(rank)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    (folder / str(rank)).write_bytes(pickle.dumps(run(job)))
    dist.barrier()


def on_ranks(parent, run, job):
    """Returns each rank's result."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    start_processes(be_rank, (folder, run, job), RANKS, start_method="fork")
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(RANKS)]


def main(folder, jobs):
    torch.set_num_threads(1)
    engine_megatron.load()
    engine_deepspeed.load()
    seen = {
        job: SimpleNamespace(
            plain=on_ranks(folder, run_plain, job), probed=on_ranks(folder, run_probed, job)
        )
        for job in jobs
    }
    (folder / "seen").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
