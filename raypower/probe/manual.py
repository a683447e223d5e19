"""For loops in which the probe cannot find its own way. Outside an attached job, all do nothing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from raypower.probe.probe import Probe

probe: "Probe | None" = None


def watch(model: "nn.Module") -> None:
    """Take the marks in this model, which the loop calls, and not in one that the probe finds."""
    if probe:
        probe.watch(model)


def mark() -> None:
    """This rank has reached a point that all ranks pass, and has not yet waited for them there.

    A step's first mark should be the start of its compute. Up to 15 count, and replace a model's.
    """
    if probe:
        probe.mark()


def step() -> None:
    """A step has ended. Alone, this is enough for one common cap, as under a CUDA graph.

    With `mark()`, call it right after the step's last collective.
    """
    if probe:
        probe.step()
