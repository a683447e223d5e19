"""Why a job's steps do not show which of its GPUs is slow."""

from enum import Enum


class Blindness(str, Enum):
    """The values travel from the probe to the coordinator, so they keep their spelling."""

    ONE_GPU = "one-gpu"
    PIPELINE = "pipeline"
    GROUPS = "groups"
    NO_MODEL = "no-model"
    NO_PASSES = "no-passes"
    NO_REDUCTION = "no-reduction"
    UNLIKE_RANKS = "unlike-ranks"
    PROBE_ERROR = "probe-error"
