"""The time that each of four ranks takes in a layer, in the jobs of `engines.py`."""

import torch.distributed as dist

from tests.probe.own_time import work
from tests.probe.training import Pace

RANKS = 4
MICROBATCHES = 4
# The time of a pipeline's first stage for a microbatch, and that of a job with no pipeline.
STAGE_S = 0.03
MODEL_S = 0.06
# The work of each stage.
STAGES = (1.0, 1.3)
# In a pipeline this rank is in the lighter stage.
SLOW_RANK = 1
SLOWNESS = {"healthy": 0.0, "slow": 0.14}
# The probe learns the loop in the first steps. The last but one of them has an evaluation.
FIRST_STEPS = 7
EVALUATED_STEP = FIRST_STEPS - 1
PHASE_STEPS = 12
STEPS = FIRST_STEPS + len(SLOWNESS) * PHASE_STEPS


class Loads:
    """Set for each run. A run that is only for its result takes no time in its layers."""

    is_timed = True


def phase_of(number):
    """The phase of the step with this number, counted from 1."""
    if number <= FIRST_STEPS:
        return None
    return list(SLOWNESS)[(number - 1 - FIRST_STEPS) // PHASE_STEPS]


def steps(has_stages, stretch=1):
    """Yields each step's number, once this rank's pace in it is set."""
    layer_s = stretch * (STAGE_S if has_stages else MODEL_S)
    for number in range(1, STEPS + 1):
        phase = phase_of(number)
        Pace.layer_s = layer_s if phase and Loads.is_timed else 0
        Pace.slowness = SLOWNESS[phase] if phase and dist.get_rank() == SLOW_RANK else 0
        yield number


def take_time_before(module, share):
    """Make a module wait for this share of a layer's time, in each pass."""
    module.register_forward_pre_hook(lambda _, inputs: (work(inputs[0], share), *inputs[1:]))


def favour_some(experts):
    """As if routing gave the even ranks' experts far more tokens. That makes no GPU slow."""
    take_time_before(experts, 0.4 if dist.get_rank() % 2 == 0 else 0.0)
