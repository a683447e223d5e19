"""Lets four ranks share a few busy cores, and still be timed as if each had a GPU to itself."""

import time
from pathlib import Path

import torch

from raypower.probe.clocks import END, HostClock
from tests.probe.training import BACKWARD, Pace

SCHEDULER = Path("/proc/thread-self/schedstat")


@torch.library.custom_op("own_time::work", mutates_args=())
def work(inputs: torch.Tensor, share: float) -> torch.Tensor:
    time.sleep(share * Pace.layer_s * (1 + Pace.slowness))
    return inputs.clone()


work.register_fake(lambda inputs, _: torch.empty_like(inputs))
work.register_autograd(
    lambda context, gradient: (work(gradient, BACKWARD * context.share), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "share", inputs[1]),
)


class SleepClock(HostClock):
    """Inside a step it runs only while the thread sleeps, in a layer or in a wait for a peer.

    It leaves out the time on a core and in the queue for one, which other processes decide.
    """

    def stamp(self, slot):
        super().stamp(slot)
        if slot != END:
            self._stamps_s[slot] = asleep_s()


def asleep_s():
    while True:
        queued_s = queue_s()
        now_s = time.monotonic() - time.thread_time() - queued_s
        # Otherwise the thread lost its core in between.
        if queue_s() == queued_s:
            return now_s


def queue_s():
    return int(SCHEDULER.read_text().split()[1]) / 1e9 if SCHEDULER.exists() else 0.0
