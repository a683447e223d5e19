"""A small network whose layers take a set time, and a loop that trains it in four phases."""

import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

LAYERS = 6
# Long enough that 5% of the layers' time stands well clear of a scheduler's 1 to 2 ms of noise.
LAYER_S = 0.025
# A layer's backward pass takes this share of its forward pass.
BACKWARD = 0.2
LOADER_S = 0.02
PHASE_STEPS = 20
# What ails rank 1 in each phase: the share by which its layers are slow, and its loader's delay.
PHASES = {"healthy": (0, 0), "5% slow": (0.05, 0), "30% slow": (0.3, 0), "loader": (0, LOADER_S)}
# The probe learns the loop in these, and the compiler works.
FIRST_STEPS = 6
STEPS = FIRST_STEPS + len(PHASES) * PHASE_STEPS


class Pace:
    """Set by the loop. With no `layer_s`, as in the run that is only for its loss, none waits."""

    layer_s = LAYER_S
    slowness = 0.0
    # The thread's CPU time when the last layer ended.
    cpu_s = 0.0


@torch.library.custom_op("stacks::work", mutates_args=())
def work(inputs: torch.Tensor, share: float) -> torch.Tensor:
    """Real compute counts toward the set time, as a VM's cores can differ twofold in speed."""
    computed_s = time.thread_time() - Pace.cpu_s
    time.sleep(max(share * Pace.layer_s * (1 + Pace.slowness) - computed_s, 0))
    Pace.cpu_s = time.thread_time()
    return inputs.clone()


work.register_fake(lambda inputs, _: torch.empty_like(inputs))
work.register_autograd(lambda _, gradient: (work(gradient, BACKWARD), None))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, inputs):
        return work(self.linear(inputs), 1.0).tanh()


class Network(nn.Module):
    def __init__(self, call=lambda layer, inputs: layer(inputs), layers=LAYERS):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.call = call

    def forward(self, inputs):
        stream = self.first(inputs)
        for layer in self.layers:
            stream = self.call(layer, stream)
        return stream


def phase_of(number):
    """The phase of the step with this number, counted from 1."""
    return list(PHASES)[(number - 1 - FIRST_STEPS) // PHASE_STEPS] if number > FIRST_STEPS else None


def batches(passes=1, steps=STEPS):
    """Yields each step's number and each of its batches, as a loader would."""
    random = torch.Generator().manual_seed(dist.get_rank())
    for number in range(1, steps + 1):
        ailing = dist.get_rank() == 1 and Pace.layer_s and phase_of(number)
        Pace.slowness, loader_s = PHASES[phase_of(number)] if ailing else (0, 0)
        for index in range(passes):
            time.sleep(loader_s)
            yield number, index == passes - 1, torch.randn(2, 4, generator=random)


def train(
    model,
    passes=1,
    optimizers=1,
    scaled=False,
    before=lambda batch: 0,
    after_backward=lambda: None,
    steps=STEPS,
):
    """Returns the last loss. `before` gives the targets, ahead of the trained pass."""
    parameters = list(model.parameters())
    steppers = [torch.optim.SGD(parameters[i::optimizers], lr=0.01) for i in range(optimizers)]
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for number, is_last, batch in batches(passes, steps):
        with torch.no_grad():
            targets = before(batch)
        with getattr(model, "no_sync", nullcontext)() if not is_last else nullcontext():
            loss = (model(batch) - targets).square().sum()
            scaler.scale(loss * (float("inf") if scaled and number % 7 == 0 else 1)).backward()
        if not is_last:
            continue
        after_backward()
        for optimizer in steppers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    return loss.item()
