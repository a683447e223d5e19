"""A whole step that is captured in a CUDA graph, and then replayed.

These run last, as a capture that fails can leave CUDA unusable for the process.
"""

import numpy as np
import pytest
import torch

import raypower
from raypower.protocol.blindness import Blindness

# DDP can be captured only after 11 steps.
EAGER_STEPS = 12
REPLAYS = 20
# The probe needs a few replays to tell that the loop has changed.
CHECKED = 10
# Events resolve about a microsecond, and their differences are 32-bit floats.
ROUNDING_S = 2e-5


@pytest.fixture
def train(machine, network, parallelize):
    """Returns the last loss, and the loop's own events before and after each `raypower.step()`."""
    cuda = machine.cuda
    stream = cuda.Stream()

    def now():
        event = cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def run(framework):
        layers, batch = network()
        model = parallelize(framework, layers, layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for _ in range(EAGER_STEPS):
            step()
        graph = cuda.CUDAGraph()
        # In this mode, a query of an event from any thread would break the capture.
        with cuda.graph(graph, stream=stream, capture_error_mode="global"):
            loss = step()
        events = []
        for _ in range(REPLAYS):
            graph.replay()
            before = now()
            raypower.step()
            events.append((before, now()))
            cuda.synchronize()
        # The probe reads a step's events in a later step. Nothing ran in this one.
        raypower.step()
        return loss.item(), events

    with cuda.stream(stream):
        yield run


@pytest.mark.parametrize(
    ("framework", "reason"),
    [("none", Blindness.ONE_GPU), ("DDP", Blindness.NO_PASSES), ("FSDP2", Blindness.NO_PASSES)],
)
def test_a_capture_survives_the_probe_and_step_alone_times_the_replays(
    framework, reason, train, probed, figure
):
    plain_loss, _ = train(framework)
    with probed() as emitted:
        loss, events = train(framework)
    assert loss == plain_loss

    # The captured step has a number too.
    by_replay = {step.number - EAGER_STEPS - 2: step for step in emitted}
    replays = range(REPLAYS - CHECKED, REPLAYS)
    for replay in replays:
        step = by_replay[replay]
        assert (step.marks_s, step.blindness) == ((), reason)
        before_last, after_last = events[replay - 1]
        before, after = events[replay]
        least_s = after_last.elapsed_time(before) / 1e3
        most_s = before_last.elapsed_time(after) / 1e3
        assert least_s - ROUNDING_S <= step.step_s <= most_s + ROUNDING_S
    step_s = np.median([by_replay[replay].step_s for replay in replays])
    figure(
        "A captured step, timed by `raypower.step()`",
        {"Framework": framework, "Step": f"{step_s * 1e3:.2f} ms", "No marks, as": reason.value},
    )
