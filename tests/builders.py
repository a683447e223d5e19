"""Values that many tests need."""

import time

import numpy as np

from raypower.control import Gpu, Sample


def gpus(count, *, per_node=None, min_w=200, max_w=700, cap_w=700):
    return [
        Gpu(id=f"g{i}", node=f"n{i // (per_node or count)}", min_w=min_w, max_w=max_w, cap_w=cap_w)
        for i in range(count)
    ]


def sample(step, arrivals_s, cap_w, step_s=1.0):
    """A step with one mark."""
    marks_s = np.array(arrivals_s, dtype=float)[:, None]
    return Sample(step=step, step_s=step_s, marks_s=marks_s, cap_w=cap_w)


def eventually(check, timeout_s=30):
    """The first true value of `check()`. The timeout bounds a hang, and is no speed goal."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline_s, f"still {value!r} after {timeout_s} s"
        time.sleep(0.05)
    return value
