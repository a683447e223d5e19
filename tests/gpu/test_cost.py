"""What the probe adds to a Llama step. The cost is printed, and no test depends on it."""

import gc
import time

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

# A new probe finds the model in these, and drops the hooks that it does not need.
FIRST_STEPS = 5
STEPS = 8


def mean_step_s(cuda, step):
    for _ in range(FIRST_STEPS):
        step()
    cuda.synchronize()
    began_s = time.perf_counter()
    for _ in range(STEPS):
        step()
    cuda.synchronize()
    spent_s = time.perf_counter() - began_s
    # The probe reads a step's events in a later step.
    step()
    return spent_s / STEPS


@pytest.mark.parametrize("batch", ["long", "short"])
@pytest.mark.parametrize("framework", ["DDP", "FSDP2"])
def test_every_step_of_a_llama_has_its_marks(
    framework, batch, machine, parallelize, probed, figure
):
    # A wrapped model is in reference cycles, so the last one may still have its memory.
    gc.collect()
    torch.manual_seed(0)
    config = LlamaConfig(**machine.llama, use_cache=False)
    with machine.device:
        llama = LlamaForCausalLM(config).to(torch.bfloat16)
        tokens = torch.randint(config.vocab_size, machine.batch_shapes[batch])
    parameters = sum(parameter.numel() for parameter in llama.parameters())
    model = parallelize(framework, llama, llama.model.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def probed_step_s():
        with probed() as steps:
            step_s = mean_step_s(machine.cuda, step)
        marked = {step.number for step in steps if len(step.marks_s) > 2}
        assert marked >= set(range(FIRST_STEPS + 1, FIRST_STEPS + STEPS + 1))
        assert np.isfinite([step.marks_s for step in steps]).all()
        return step_s

    plain_s = []
    probed_s = []
    for turn in range(machine.rounds):
        # They take turns to go first, so that a GPU that warms up favours neither.
        if turn % 2:
            probed_s.append(probed_step_s())
        plain_s.append(mean_step_s(machine.cuda, step))
        if not turn % 2:
            probed_s.append(probed_step_s())

    added_s = np.subtract(probed_s, plain_s)
    error_s = added_s.std(ddof=1) / np.sqrt(machine.rounds)
    figure(
        f"The probe on a Llama of {parameters / 1e9:.2g}B parameters in bf16: the mean of "
        f"{machine.rounds} pairs of {STEPS} steps, ± two standard errors",
        {
            "Stack": framework,
            "Tokens": " × ".join(map(str, tokens.shape)),
            "Step with no probe": f"{np.mean(plain_s) * 1e3:.1f} ms",
            "The probe adds": f"{added_s.mean() * 1e3:.2f} ± {2 * error_s * 1e3:.2f} ms",
            "Share": f"{added_s.mean() / np.mean(plain_s):.2%}",
        },
    )
