"""All that the hybrid policy has learned about a job. It feeds each of the estimators."""

import math

import numpy as np

from raypower.arrays import Floats
from raypower.control.adaptive.outliers import OutlierFilter, StepKind
from raypower.control.adaptive.slowdown import Slowdown
from raypower.control.bounds import Bounds
from raypower.control.hybrid.busy import BusyTimes
from raypower.control.hybrid.draws import Draws
from raypower.control.hybrid.planner import Planner
from raypower.control.hybrid.schedule_fit import ScheduleFit, Stretch, guess_microbatches
from raypower.control.hybrid.step_model import Softness
from raypower.control.policy import Situation
from raypower.measure.layout import Layout
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading

# A soft maximum at this many standard deviations is near the expected largest of 8 to 1,000.
_SOFTNESS = 0.6
_LEAST_SOFTNESS = 0.0005
# This share of a move's change in busy times may show in the step's time, beyond the prediction.
_MOVE_UNCERTAINTY = 0.2
# The step's mean time is that of about this many steps at most.
_MEMORY_STEPS = 100


class JobModel:
    def __init__(self, layout: Layout) -> None:
        self.slowdown = Slowdown()
        self.is_tuned = False
        self._layout = layout
        self._busy = BusyTimes(layout, np.zeros(len(layout.stage)))
        self._draws = Draws(layout)
        self._fit = ScheduleFit(layout)
        self._outliers = OutlierFilter()
        # The caps that the estimates are for.
        self._in_force_w: Floats | None = None
        self._microbatches: int | None = None
        # The mean ln(step time) since those caps came, and the steps in it.
        self._log_step = 0.0
        self._steps = 0
        # The steps before the last move, unless the job has changed since.
        self._before: Stretch | None = None

    @property
    def can_plan(self) -> bool:
        return self._busy.noise.is_known and self._steps > 0

    @property
    def log_step(self) -> float:
        return self._log_step

    @property
    def log_step_variance(self) -> float:
        return self.slowdown.noise / max(self._steps, 1)

    def resume(self) -> None:
        """The first caps will be another controller's, whose slowdown is not known."""
        self.is_tuned = True
        self.slowdown.expect_jump(1.0, deepest_cut=1.0)

    def deepest_cut(self, baseline_w: Floats) -> float:
        """How far under the baseline the most cut GPU is, in ln(cap)."""
        if self._in_force_w is None or not self.is_tuned:
            return 0.0
        return max(float(np.log(baseline_w / self._in_force_w).max()), 0.0)

    def follow_caps(self, caps_w: Floats, baseline_w: Floats, bounds: Bounds) -> None:
        """Carry the estimates over to the caps now in force."""
        before_w = self._in_force_w
        if before_w is not None and (caps_w == before_w).all():
            return
        self._in_force_w = caps_w
        if before_w is None:
            self._busy = BusyTimes(self._layout, np.log(caps_w))
        else:
            self._predict(caps_w, bounds)
        # Unless it has resumed, the first caps stand for the baseline, whatever they are.
        is_first = before_w is None and not self.is_tuned
        self.is_tuned = not (is_first or np.abs(caps_w - baseline_w).max() < 1)
        if not self.is_tuned:
            self.slowdown.restart()

    def learn(self, reading: Reading, situation: Situation) -> StepKind:
        """Nothing is learned from an outlier. A GPU that changes pace makes a new workload too."""
        at_baseline = situation.phase is Phase.BASELINE
        baseline_w = situation.baseline_w
        is_outlier = self.slowdown.is_outlier(reading.step_s, at_baseline)
        kind = self._outliers.classify(held=False, outlier=is_outlier)
        if kind is StepKind.OUTLIER:
            return kind
        deepest_cut = self.deepest_cut(baseline_w)
        if kind is StepKind.NEW_WORKLOAD:
            self.slowdown.expect_jump(1.0, deepest_cut)
            self._busy.forget(np.ones(len(baseline_w), dtype=bool))
            self._forget_steps()
        has_changed = self.slowdown.learn(reading.step_s, at_baseline, deepest_cut)
        if at_baseline:
            return kind
        assert reading.busy_s is not None
        if self._busy.learn(np.log(reading.busy_s)).any() or has_changed:
            self._forget_steps()
            kind = StepKind.NEW_WORKLOAD
        self._draws.learn(reading, situation.bounds.ceiling_w, self.is_tuned)
        self._microbatches = reading.sample.microbatches
        self._steps = min(self._steps + 1, _MEMORY_STEPS)
        self._log_step += (math.log(reading.step_s) - self._log_step) / self._steps
        return kind

    def planner(self, bounds: Bounds, stride: float) -> Planner:
        estimate = self._busy.estimate()
        curves = estimate.curves()
        noise = self._busy.noise
        # An error in the estimates has the same effect as jitter.
        error = float(np.median(estimate.variance)) / noise.total
        variances = np.array([noise.in_group, noise.between_groups]) * (1 + min(error, 1.0))
        if self._layout.group_count == len(self._layout.group):
            variances[0] = variances[1]
        softness = Softness(*(_SOFTNESS * np.sqrt(variances)).tolist()).at_least(_LEAST_SOFTNESS)
        now = Stretch(curves.log_busy, self._log_step, self.log_step_variance)
        self._fit.set_microbatches(self._microbatches or guess_microbatches(self._layout, now))
        if self._before is not None and self._steps:
            self._fit.learn(self._before, now, softness)
            self._before = None
        model, share = self._fit.best(now, softness)
        return Planner(curves, model, softness, share, self._draws.yields(), bounds, stride)

    def worst_added(self, planner: Planner, caps_w: Floats, deviations: float) -> float:
        """What these caps would add to ln(step time), if each cut bit harder than is expected."""
        steepest = self._busy.estimate().curves(deviations)
        log_cap = np.log(caps_w)
        log_busy = np.maximum(steepest.log_busy_at(log_cap), planner.curves.log_busy_at(log_cap))
        return planner.added_by(log_busy)

    def _forget_steps(self) -> None:
        self._steps = 0
        self._before = None

    def _predict(self, caps_w: Floats, bounds: Bounds) -> None:
        """The filters' prediction step, for a move to these caps."""
        added = 0.0
        uncertainty = 1.0
        if self._busy.estimate().is_known:
            planner = self.planner(bounds, stride=0.0)
            added = planner.added(caps_w)
            change = planner.curves.log_busy_at(np.log(caps_w)) - planner.curves.log_busy
            uncertainty = _MOVE_UNCERTAINTY * float(np.sqrt(np.mean(change**2)))
            uncertainty += self.worst_added(planner, caps_w, deviations=1.0) - added
            if self._steps:
                log_busy = planner.curves.log_busy
                self._before = Stretch(log_busy, self._log_step, self.log_step_variance)
        self.slowdown.shift(added, uncertainty)
        self._busy.move(np.log(caps_w))
        self._steps = 0
