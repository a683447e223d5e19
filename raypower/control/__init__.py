"""The algorithm, with no Ray, torch, I/O or clock: samples go in, and caps come out."""

from raypower.control.controller import Controller
from raypower.control.values import Decision, Gpu
from raypower.measure.sample import Sample

__all__ = ["Controller", "Decision", "Gpu", "Sample"]
