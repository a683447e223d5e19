"""A pipeline's chunks on the device. One GPU can run only a pipeline of one stage."""

import numpy as np
import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

MICROBATCHES = 8
FIRST_STEPS = 4
STEPS = 8


def test_a_stage_has_its_work_in_every_step_and_the_same_loss(
    machine, mesh, network, probed, figure
):
    def train():
        layers, batch = network()
        batch = batch.repeat(MICROBATCHES, 1)
        stage = PipelineStage(layers, 0, 1, machine.device, group=mesh.get_group())
        schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
        for number in range(FIRST_STEPS + STEPS + 1):
            # The probe reads a step's events in a later step.
            if number == FIRST_STEPS + STEPS:
                machine.cuda.synchronize()
            losses = []
            schedule.step(batch, target=batch, losses=losses)
            optimizer.step()
            optimizer.zero_grad()
        return losses[-1].item()

    plain_loss = train()
    with probed() as emitted:
        assert train() == plain_loss

    steps = [step for step in emitted if FIRST_STEPS < step.number <= FIRST_STEPS + STEPS]
    assert len(steps) == STEPS
    for step in steps:
        assert (step.work.stage, step.work.leaders, step.work.microbatches) == (0, (), MICROBATCHES)
        assert step.work.own_s == step.work.group_s > 0
    figure(
        f"A stage that never waits, and so is busy for nearly all its step: medians of {STEPS}",
        {
            "Step": f"{np.median([step.step_s for step in steps]) * 1e3:.2f} ms",
            "Busy": f"{np.median([step.work.group_s for step in steps]) * 1e3:.2f} ms",
        },
    )
