"""What the probe needs to know about a framework that runs microbatches through stages.

A *chunk* is one pass of one microbatch through one part of the model. An adapter only names the
functions that run chunks. The probe wraps them, times a few microbatches in each step, and takes
the wrappers off for the rest of the step and at the end of the job.

An adapter need not report collectives. The probe sees those that a forward chunk launches, whether
functional or plain `torch.distributed`. They end and begin the gaps, and give the rank's leaders.

Steps are counted as for any job: by the optimizer, or by an `Adapter` that has `ends_steps`.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import nn

from raypower.protocol.blindness import Blindness


class Pass(str, Enum):
    """Every pipeline has the first two. The others are for what lies outside those."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    LOSS = "loss"


class Chunk(NamedTuple):
    """`part` tells a rank's virtual stages apart.

    `microbatch` counts from 0. If it is None, the probe counts the calls for that pass and part.
    """

    part: Hashable = 0
    microbatch: int | None = None


class Plan(NamedTuple):
    """One run of a schedule. An evaluation is not training."""

    microbatches: int
    is_training: bool


class Taps(Protocol):
    """Each method wraps the function `name` of an `owner`: a class, a module, an object or a dict.

    The callbacks get that function's own arguments, with `self` first if the owner is a class.
    If one raises, or if the function is missing, the job gets `uniform` control and trains on.
    """

    def schedule(self, owner: Any, name: Hashable, plan: Callable[..., Plan]) -> None:
        """A function that runs all the microbatches. The optimizer may step inside it.

        This is optional. Without it the chunks' wrappers stay on to count the microbatches, which
        costs a little for each, and a forward chunk under `no_grad` is taken for an evaluation.
        """

    def chunk(
        self, owner: Any, name: Hashable, kind: Pass, locate: Callable[..., Chunk] | None = None
    ) -> None:
        """A function that runs one chunk. It must hold no other, and no wait for another stage.

        The first and the last microbatch may hold waits for data-parallel peers.
        """

    def data_parallel_wait(self, owner: Any, name: Hashable) -> None:
        """A function in any chunk that may wait for data-parallel peers. Its time is left out."""

    def uneven_work(self, owner: Any, name: Hashable) -> None:
        """A function in a forward chunk whose work differs within a group, such as the experts'.

        It counts in the chunk's time, and in no gap. Between a pair of all-to-alls that carry
        tokens the probe knows this by itself.
        """


class Pipeline:
    """One is made for each worker. A framework that has a single stage may use it too.

    `stage` is the rank's place in the pipeline, from 0: the first, if it runs several parts.
    `modules` are those parts. `groups` has any process groups that its layers are known to wait
    for. If the probe sees no collective of one, the job gets one cap for each group.
    """

    # What a coordinator is told that cannot read a `Work`.
    blindness = Blindness.PIPELINE
    # Whether its layers wait for their groups in ways that the probe cannot see.
    hides_collectives = False

    def __init__(
        self, stage: int, modules: Sequence[nn.Module], groups: Sequence[dist.ProcessGroup] = ()
    ) -> None:
        self.stage = stage
        self.modules = modules
        self.groups = groups

    @staticmethod
    def kinds() -> tuple[type, ...]:
        """The types that `find` looks for, besides modules. This must import no framework."""
        return ()

    @classmethod
    def find(cls, found: Sequence[Any]) -> "Pipeline | None":
        """The job's pipeline, if it is this framework's. Called at an optimizer's first steps.

        `found` has every module of the process, and every object of any adapter's `kinds`.
        """
        raise NotImplementedError

    def tap(self, taps: Taps) -> None:
        """Name the functions to wrap."""
        raise NotImplementedError
