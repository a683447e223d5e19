"""The policy for hybrid jobs. It plans by a model of the step, and trusts only the measured one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypower.arrays import Floats
from raypower.config import Config
from raypower.control.adaptive.baseline_schedule import BaselineSchedule
from raypower.control.adaptive.move_timer import MoveTimer
from raypower.control.adaptive.outliers import StepKind
from raypower.control.bounds import Bounds
from raypower.control.hybrid import rule
from raypower.control.hybrid.job_model import JobModel
from raypower.control.hybrid.planner import Planner
from raypower.control.hybrid.trial import Trial
from raypower.control.policy import BaselineRequest, Move, Situation, describe_change
from raypower.control.values import Gpu
from raypower.measure.layout import Layout
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading

# The most that one move changes ln(cap): what was learned holds only nearby.
_STRIDE = 0.1
# A move that fails halves the gain, which is the share of the stride to take. Others restore it.
_LEAST_GAIN = 1 / 16
_RECOVERY = 1.3
# After a failure the next move waits for this many steps, over the gain.
_REST_STEPS = 10
# The next move waits until the step's time is known this well, within these numbers of steps.
_STEP_ERROR = 0.001
_FEWEST_STEPS = 4
_MOST_STEPS = 20
# A move may add this much to ln(step time) beyond its room. In `gpu-red` the rule mends so little.
_OVERSHOOT_SAVING = 0.005
_OVERSHOOT_HASTENING = 0.0003
# Caps that differ from the last step's by this share of their sum were moved by a budget.
_OTHER_CAPS = 0.002


class Hybrid:
    """Evens out each group, and spends a stage's slack as far as that pays.

    - `JobModel` learns from each step how busy times and the step time respond to the caps.
    - `rule` says whether a move is worth making, and has `Planner` work out its caps.
    - `Trial` has a move taken back if it makes the measured step too long.
    - `MoveTimer` and `BaselineSchedule` serve it as they do the adaptive policy.
    """

    def __init__(self, config: Config, gpus: Sequence[Gpu], layout: Layout) -> None:
        self.layout = layout
        self._config = config
        self._gpus = gpus
        self._saves_power = config.mode == "gpu-red"
        self._model = JobModel(layout)
        self._timer = MoveTimer(len(gpus))
        self._schedule = BaselineSchedule(config.max_slowdown)
        # None if the warm-up is to be counted from the next step.
        self._warm_step: int | None = config.warmup_steps
        self._planner: Planner | None = None
        self._wish: tuple[Bounds, Floats] | None = None
        self._trial: Trial | None = None
        # As of the last step: the tuned caps, the baseline and the microbatches.
        self._asked_w: Floats | None = None
        self._baseline_w: Floats = np.zeros(len(gpus))
        self._microbatches: int | None = None
        # Whether the job or its budget has changed since the caps were compared with the baseline.
        self._has_news = False
        self._gain = 1.0
        self._rest_steps = 0.0

    def observe(self, reading: Reading, situation: Situation) -> Move | BaselineRequest | None:
        if self._warm_step is None:
            self._warm_step = reading.step + self._config.warmup_steps
        if situation.phase is Phase.BASELINE:
            self._schedule.on_baseline_step()
        self._follow_changes(reading, situation)
        kind = self._learn(reading, situation)
        if kind is None or situation.phase is Phase.BASELINE:
            return None
        self._timer.count_step(reading, situation.tuned_w)
        taken_back = self._judge(reading, situation)
        if taken_back or kind is StepKind.OUTLIER:
            return taken_back
        if self._has_news and self._timer.landed_steps and self._model.can_plan:
            retreat = self._retreat(situation)
            if retreat:
                return retreat
        if self._model.is_tuned:
            self._schedule.on_tuned_step()
        if reading.step < self._warm_step or not self._is_due():
            return None
        if self._saves_power:
            steps = self._timer.landed_steps
            request = self._schedule.request(
                self._model, situation.baseline_w, steps, reading.step_s
            )
            if request:
                self._timer.plan_soon()
                return request
        self._timer.plan_later()
        return self._decide(situation)

    def on_new_bounds(self) -> None:
        self._timer.plan_soon()

    def resume(self) -> None:
        self._warm_step = None
        self._model.resume()

    def wish_w(self, bounds: Bounds) -> Floats | None:
        # The coordinator asks at every tick, and the search is long.
        if self._planner and (self._wish is None or self._wish[0] is not bounds):
            self._wish = bounds, replace(self._planner, bounds=bounds).fastest_w()
        return self._wish[1] if self._wish else None

    def _follow_changes(self, reading: Reading, situation: Situation) -> None:
        """What a budget or another number of microbatches does to the step is no move's fault."""
        if self._asked_w is not None and _differ(situation.tuned_w, self._asked_w):
            self._trial = None
            self._timer.start_over()
            self._timer.on_move(situation.tuned_w - self._asked_w)
        if reading.sample.microbatches != self._microbatches:
            self._trial = None
        self._has_news |= _differ(situation.baseline_w, self._baseline_w)
        self._asked_w = situation.tuned_w
        self._baseline_w = situation.baseline_w
        self._microbatches = reading.sample.microbatches

    def _learn(self, reading: Reading, situation: Situation) -> StepKind | None:
        """None for a step that ran under two sets of caps."""
        if situation.phase is Phase.TUNED:
            self._model.follow_caps(reading.cap_w, situation.baseline_w, situation.bounds)
        if self._timer.see_caps(reading.cap_w) or situation.phase is Phase.BETWEEN:
            return None
        kind = self._model.learn(reading, situation)
        if kind is StepKind.NEW_WORKLOAD:
            self._has_news = True
            self._timer.start_over()
            if self._trial and self._trial.is_over:
                self._trial = None
        return kind

    def _is_due(self) -> bool:
        steps = np.clip(self._model.slowdown.noise / _STEP_ERROR**2, _FEWEST_STEPS, _MOST_STEPS)
        has_waited = self._timer.landed_steps >= max(steps, self._rest_steps)
        return has_waited and self._timer.is_due and self._model.can_plan

    def _judge(self, reading: Reading, situation: Situation) -> Move | None:
        """Take the last move back, if it has failed."""
        trial = self._trial
        if trial is None or not self._timer.landed_steps:
            return None
        if not trial.see(reading.step_s, self._model.slowdown.noise):
            return None
        self._trial = None
        self._gain = max(self._gain / 2, _LEAST_GAIN)
        self._rest_steps = _REST_STEPS / self._gain
        reason = f"taking back a move that made steps {math.expm1(trial.added):.2%} longer"
        return self._commit(Move(trial.before_w, reason), situation)

    def _retreat(self, situation: Situation) -> Move | None:
        """Strides would take too long to undo caps that suited the job or its budget before."""
        self._has_news = False
        if not self._model.is_tuned:
            return None
        allowed = self._config.max_slowdown if self._saves_power else 0.0
        planner = self._model.planner(situation.bounds, stride=0.0)
        planned = rule.start_again(self._model, planner, situation.baseline_w, allowed)
        if planned is None:
            return None
        self._trial = None
        return self._commit(planned, situation)

    def _decide(self, situation: Situation) -> Move | None:
        model = self._model
        stride = _STRIDE * self._gain * self._timer.gain
        self._planner = model.planner(situation.bounds, stride)
        self._wish = None
        if self._saves_power:
            planned = rule.save_power(model, self._planner, self._config.max_slowdown)
        else:
            planned = rule.gain_speed(model, self._planner, situation.tuned_w)
        move = self._commit(planned, situation) if planned else None
        if move:
            self._rest_steps = 0.0
            if self._trial:
                self._gain = min(self._gain * _RECOVERY, 1.0)
            self._trial = self._next_trial(situation.tuned_w)
        return move

    def _next_trial(self, tuned_w: Floats) -> Trial:
        model = self._model
        if self._saves_power:
            allowed = max(rule.room_under(self._config.max_slowdown, model), 0.0)
            allowed += _OVERSHOOT_SAVING
            return Trial(tuned_w, model.log_step, model.log_step_variance, allowed)
        # Small losses must not add up, so a move is judged against the best caps so far.
        last = self._trial
        if last and last.before < model.log_step:
            return Trial(last.before_w, last.before, last.variance, _OVERSHOOT_HASTENING)
        return Trial(tuned_w, model.log_step, model.log_step_variance, _OVERSHOOT_HASTENING)

    def _commit(self, move: Move, situation: Situation) -> Move | None:
        caps_w = situation.bounds.fit(move.caps_w)
        change_w = caps_w - situation.tuned_w
        if np.abs(change_w).max() < 1:
            return None
        self._timer.on_move(change_w)
        self._asked_w = caps_w
        return Move(caps_w, f"{move.reason}: {describe_change(self._gpus, change_w)}")


def _differ(caps_w: Floats, others_w: Floats) -> bool:
    return bool(np.abs(caps_w - others_w).sum() > _OTHER_CAPS * others_w.sum())
