"""The algorithm, with no Ray, torch, I/O or clock: samples go in, and caps come out.

Names load on first use, as the keeper takes its grants from here and must not need NumPy.
"""

from typing import TYPE_CHECKING

from raypower import lazy

if TYPE_CHECKING:
    from raypower.control.controller import Controller
    from raypower.control.values import Decision, Gpu
    from raypower.measure.sample import Sample

__all__ = ["Controller", "Decision", "Gpu", "Sample"]

__getattr__ = lazy.names(
    __name__,
    {
        "Controller": "raypower.control.controller",
        **dict.fromkeys(("Decision", "Gpu"), "raypower.control.values"),
        "Sample": "raypower.measure.sample",
    },
)
