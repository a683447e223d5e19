"""One step of a job with tensor groups and pipelines, from its GPUs' compute times.

Ranks count through a tensor group first, then through the replicas, and then through the stages.
Arrays are `[..., gpu]`, so that many steps can be laid out at once.
"""

import numpy as np

from raypower.arrays import Floats
from raypower.measure.layout import Layout
from raypower.sim.pipeline import Pipeline
from raypower.sim.scenario import Scenario
from raypower.sim.timeline import Timeline

# Shares of a group's nominal compute: its collectives, and the sending of one microbatch's pass.
_TENSOR_COLLECTIVES = 0.08
_SEND = 0.01
# The share of a step that the last collective and the optimizer take.
_LAST_COLLECTIVE = 0.02


class HybridJob:
    """`loads` has each GPU's nominal compute, as a share of the scenario's `step_s`."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        stages = scenario.stages
        self.replicas = scenario.gpus // (stages * scenario.tensor)
        self._shape = (stages, self.replicas, scenario.tensor)
        stage, replica, _ = np.indices(self._shape).reshape(3, -1).tolist()
        self.layout = Layout(
            stage if stages > 1 else [None] * scenario.gpus,
            [
                f"{s}.{r}" if scenario.tensor > 1 else None
                for s, r in zip(stage, replica, strict=True)
            ],
        )
        stage_loads = np.array(scenario.stage_loads or [1.0] * stages)
        collectives = _TENSOR_COLLECTIVES if scenario.tensor > 1 else 0.0
        path = stage_loads.max() + (stage_loads.sum() - stage_loads.max()) / scenario.microbatches
        stage_loads /= path * (1 + collectives)
        self.loads: Floats = stage_loads[stage]
        self._collectives_s = collectives * stage_loads[:, None] * scenario.step_s
        send_s = _SEND * stage_loads.mean() * scenario.step_s / scenario.microbatches
        self._pipeline = Pipeline(scenario.schedule, stages, scenario.microbatches, send_s)
        self._tail_s = _LAST_COLLECTIVE * scenario.step_s

    def lengths(self, random: np.random.Generator, steps: int) -> Floats:
        """`[microbatch, step and replica]`: how long each is, against the usual."""
        shape = (self._scenario.microbatches, steps * self.replicas)
        return np.exp(self._scenario.length_jitter * random.standard_normal(shape))

    def lay_out(self, start_s: Floats, compute_s: Floats, lengths: Floats) -> Timeline:
        """A group keeps the pace of its slowest GPU, and the step that of the last pipeline."""
        by_place_s = compute_s.reshape(-1, *self._shape)
        pipeline_s = self._pipeline.time_s(self._stage_s(by_place_s.max(axis=-1)), lengths)
        last_s = pipeline_s.reshape(-1, self.replicas).max(axis=-1).reshape(compute_s.shape[:-1])
        busy_s = by_place_s * lengths.mean(axis=0).reshape(-1, 1, self.replicas, 1)
        return Timeline(
            marks_s=np.empty((*compute_s.shape, 0)),
            busy_s=busy_s.reshape(compute_s.shape),
            step_s=start_s.max(axis=-1) + last_s + self._tail_s,
        )

    def weights(self, compute_s: Floats, lengths: Floats, softness: float) -> Floats:
        """The mean derivative of the steps' time by each GPU's ln(compute time).

        Those within `softness` of the slowest of a group, or of the last pipeline, share its part.
        """
        by_place_s = compute_s.reshape(-1, *self._shape)
        stage_s = self._stage_s(by_place_s.max(axis=-1))
        pipeline_s, on_path = self._pipeline.longest_path(stage_s, lengths)
        last = _odds(pipeline_s.reshape(-1, self.replicas), softness)[:, None]
        group_weight = last * on_path.reshape(len(on_path), -1, self.replicas).swapaxes(0, 1)
        weight_s = group_weight[..., None] * _odds(by_place_s, softness) * by_place_s
        return np.asarray(weight_s.mean(axis=0).ravel())

    def _stage_s(self, group_s: Floats) -> Floats:
        """From `[step, stage, replica]` to a column for each pipeline of each step."""
        stage_s: Floats = group_s + self._collectives_s
        return np.asarray(stage_s.swapaxes(0, 1).reshape(self._shape[0], -1))


def _odds(time_s: Floats, softness: float) -> Floats:
    odds = (time_s / time_s.max(axis=-1, keepdims=True)) ** (1 / softness)
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))
