"""The default policy. It learns each job as it goes, and moves caps only on evidence."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypower.arrays import Floats
from raypower.config import Config
from raypower.control.adaptive.headroom import Headroom
from raypower.control.adaptive.outliers import Kind, OutlierFilter
from raypower.control.adaptive.pace import Pace
from raypower.control.adaptive.planner import Planner, last_arrival, softness
from raypower.control.adaptive.slowdown import Slowdown
from raypower.control.adaptive.thermal_trend import ThermalTrend
from raypower.control.baseline import Baseline
from raypower.control.bounds import Bounds
from raypower.control.values import Gpu, Move
from raypower.measure.lateness import Reading
from raypower.measure.phase import Phase

# A move must be expected to gain this share of speed, or of the caps' sum.
_WORTH_SPEED, _WORTH_WATTS = 0.0003, 0.002
_LEAST_STEPS = 2
# How much of a move's size may show in the step's time, beyond the prediction.
_UNSURE = 0.1
# With the slowdown's standard error above this, only a baseline can tell which way to move.
_BLIND = 0.03
# A cut under this, in ln(cap), is shallow.
_SHALLOW = 0.04
# Divided by the steps since a move: the slowdown that its thermal drift may still explain.
_DRIFT = 0.03
# How long a move that does not land is waited for.
_PATIENCE_STEPS, _PATIENCE_S = 30, 12.0
# Baseline blocks: their aim for the slowdown's standard error, their length, and their spacing.
_BLOCK_ERROR, _BLOCK_STEPS = 0.0012, (4, 60)
_FIRST_REST_STEPS, _LONGEST_REST_STEPS = 250, 2500


class Adaptive:
    """Lead sets the shape of the caps. The budget sets their level, or in `gpu-red` the slowdown.

    Each step teaches `Pace` and `Slowdown`. Once the last move has landed, `Planner` proposes the
    next, which is made if noise cannot explain it and it is worth making.
    """

    def __init__(self, config: Config, gpus: Sequence[Gpu], baseline: Baseline) -> None:
        self._config, self._gpus, self._baseline = config, gpus, baseline
        self._pace, self._slowdown = Pace(len(gpus)), Slowdown()
        self._headroom, self._screen = Headroom(len(gpus)), OutlierFilter()
        self._heat, self._heating = ThermalTrend(len(gpus)), np.zeros(len(gpus), dtype=bool)
        self._in_force_w: Floats | None = None
        self._seen_w: Floats | None = None
        self._straddled_steps = 0
        self._untuned_w: Floats | None = None
        # Steps since the last move was asked for, and since it landed.
        self._asked_steps = self._landed_steps = 0
        self._last_move_w: Floats = np.zeros(len(gpus))
        self._boldness = 1.0
        self._news = ""
        self._plan_at = 0
        self._warm_step: int | None = config.warmup_steps
        self._planner: Planner | None = None
        self._rested_steps, self._rest_steps = 0, _FIRST_REST_STEPS

    def observe(
        self, reading: Reading, phase: Phase, caps_w: Floats, bounds: Bounds
    ) -> Move | None:
        if self._warm_step is None:
            self._warm_step = reading.step + self._config.warmup_steps
        self._heed_heat(reading)
        if phase == Phase.BASELINE:
            self._rested_steps = 0
        if phase == Phase.TUNED:
            self._follow(reading)
        if self._is_straddling(reading) or phase == Phase.BETWEEN:
            return None
        if not self._learn(reading, phase == Phase.BASELINE):
            return None
        if phase == Phase.BASELINE or not self._is_ready(reading, caps_w):
            return None
        if self._config.mode == "gpu-red" and self._ask_for_baseline():
            return None
        # The longer nothing has been worth doing, the less often it looks.
        self._plan_at = self._landed_steps + 1 + min(self._landed_steps // 8, 25)
        return self._decide(reading, caps_w, bounds)

    def reconsider(self) -> None:
        """The bounds have changed."""
        self._plan_at = 0

    def resume(self) -> None:
        """The first caps will be another controller's, whose slowdown is not known."""
        self._untuned_w, self._warm_step = self._baseline.caps_w, None
        self._slowdown.lose_track(1.0, ours=1.0)

    def wish_w(self, bounds: Bounds) -> Floats | None:
        """The next caps, if the bounds were these."""
        return replace(self._planner, bounds=bounds).fastest_w() if self._planner else None

    @property
    def _is_tuned(self) -> bool:
        return self._untuned_w is not None and self._in_force_w is not self._untuned_w

    def _is_straddling(self, reading: Reading) -> bool:
        """A step in which a cap changed ran partly under the old one, whichever it names."""
        before_w, self._seen_w = self._seen_w, reading.cap_w
        changed = before_w is not None and np.abs(reading.cap_w / before_w - 1).max() > 0.003
        self._straddled_steps = self._straddled_steps + 1 if changed else 0
        if 0 < self._straddled_steps <= _PATIENCE_STEPS:
            self._landed_steps = 0
            return True
        return False

    def _follow(self, reading: Reading) -> None:
        """Carry the estimates over to the caps now in force."""
        before_w, pace = self._in_force_w, self._pace
        moved = before_w is None or bool((reading.cap_w != before_w).any())
        self._headroom.see(reading, moved)
        if not moved:
            return
        self._in_force_w = reading.cap_w
        if before_w is None:
            pace.log_cap = np.log(reading.cap_w)
        else:
            reach_w, scale = self._headroom.reach_w, softness(pace)
            bite = np.log(np.minimum(reading.cap_w, reach_w) / np.minimum(before_w, reach_w))
            change, arrival = np.log(reading.cap_w / before_w), last_arrival(pace.lateness, scale)
            pace.move(pace.log_cap + bite, np.abs(change))
            cut = (last_arrival(pace.lateness, scale) - arrival) / pace.slope
            evening = -float(bite.mean()) - cut
            self._slowdown.move(cut, evening, _UNSURE * float(np.sqrt(np.mean(change**2))))
        if self._untuned_w is None or np.abs(reading.cap_w - self._baseline.caps_w).max() < 1:
            self._untuned_w = reading.cap_w
            self._slowdown.restart()

    def _learn(self, reading: Reading, at_baseline: bool) -> bool:
        """Returns whether the step was one to learn from."""
        outlier = self._slowdown.is_outlier(reading.step_s, at_baseline)
        kind = self._screen.sort(held=bool(reading.held.any()), outlier=outlier)
        if kind == Kind.ODD:
            return False
        if kind == Kind.NEW:
            self._slowdown.lose_track(1.0, ours=float(self._cuts().max()))
            self._pace.forget()
            self._notice("the steps have changed")
        if not at_baseline:
            changed = self._pace.learn(reading.lateness, ~reading.held)
            if changed.any() and self._landed_steps > _PATIENCE_STEPS:
                most = int(np.where(changed, np.abs(self._pace.lateness), -1).argmax())
                self._notice(f"{self._gpus[most].id} has changed pace")
        if self._slowdown.learn(reading.step_s, at_baseline, ours=float(self._cuts().max())):
            self._plan_at = 0
        return True

    def _cuts(self) -> Floats:
        """How far under the baseline each GPU is, in ln(cap)."""
        in_force_w = self._baseline.caps_w if self._in_force_w is None else self._in_force_w
        return np.maximum(np.log(self._baseline.caps_w / in_force_w), 0.0) * self._is_tuned

    def _heed_heat(self, reading: Reading) -> None:
        before, self._heating = self._heating, self._heat.rising(reading)
        if (new := self._heating & ~before).any() and self._planner:
            self._notice(f"{self._gpus[int(new.argmax())].id} is heating up")
        if self._heating.any():
            self._pace.expect_change(self._heating)
            self._plan_at = 0

    def _notice(self, news: str) -> None:
        self._news, self._plan_at, self._boldness = f"{news}; ", 0, 1.0
        self._last_move_w = np.zeros(len(self._gpus))

    def _is_ready(self, reading: Reading, caps_w: Floats) -> bool:
        self._asked_steps += 1
        self._rested_steps += self._is_tuned
        left_w = np.maximum(np.abs(caps_w - reading.cap_w) - 1, 0).sum()
        patience = max(_PATIENCE_STEPS, _PATIENCE_S / reading.step_s)
        if left_w <= 0.2 * np.abs(self._last_move_w).sum() or self._asked_steps > patience:
            self._landed_steps += 1
        warm = reading.step >= (self._warm_step or 0) and self._pace.knows_noise
        return warm and self._landed_steps >= max(self._plan_at, _LEAST_STEPS / self._boldness)

    def _ask_for_baseline(self) -> bool:
        slowdown = self._slowdown
        error = max(_BLOCK_ERROR, self._config.max_slowdown / 15)
        steps = int(np.clip(slowdown.noise / error**2, *_BLOCK_STEPS))
        # Lost: no step under the tuned caps can tell whether they or the job made the change.
        lost = max(slowdown.error, slowdown.unverified) > max(
            2 * math.sqrt(slowdown.noise / steps), 0.002, self._config.max_slowdown / 5
        )
        lost = lost and self._landed_steps > 3 * _LEAST_STEPS and self._rested_steps > 2 * steps
        # Shallow cuts can hide little slowdown, so they are checked less often.
        due = self._rested_steps >= self._rest_steps * (4 if self._cuts().max() < _SHALLOW else 1)
        if not (self._is_tuned and (lost or due)):
            return False
        self._rested_steps = 0
        self._rest_steps = min(3 * self._rest_steps, _LONGEST_REST_STEPS)
        if lost:
            self._rest_steps = 2 * _FIRST_REST_STEPS
        # A block saves nothing, so long ones come seldom.
        self._rest_steps = max(self._rest_steps, 40 * steps)
        why = "the step time has changed" if lost else "it is due"
        self._baseline.ask(steps + 1, f"measuring the baseline for {steps + 1} steps, as {why}")
        self._plan_at = 0
        return True

    def _decide(self, reading: Reading, caps_w: Floats, bounds: Bounds) -> Move | None:
        pace = self._pace
        last = pace.lateness >= pace.lateness.max() - math.sqrt(pace.noise)
        useful_w = self._headroom.update(reading, last, pace.noise)
        # The reading of a GPU that its host holds back is no reason to give it watts.
        useful_w = np.where(reading.held, np.minimum(useful_w, reading.cap_w), useful_w)
        if self._config.mode == "gpu-red":
            # Whatever the hints say, the way back to the baseline stays open.
            useful_w = np.full(len(caps_w), np.inf)
        self._planner = planner = Planner(
            copy.copy(pace), bounds, reading.cap_w, useful_w, self._headroom.reach_w, self._boldness
        )
        if self._config.mode == "gpu-red":
            planned_w, why = self._save(planner)
        else:
            planned_w, why = self._hasten(planner)
        planned_w = bounds.fit(planned_w)
        move_w = planned_w - caps_w
        if not why or np.abs(move_w).max() < 1:
            return None
        self._damp(move_w)
        reason = f"{self._news}{why}: {self._describe(move_w)}"
        self._news, self._last_move_w = "", move_w
        self._asked_steps = self._landed_steps = self._plan_at = 0
        return Move(planned_w, reason)

    def _hasten(self, planner: Planner) -> tuple[Floats, str]:
        planned_w = planner.fastest_w()
        gain = -planner.cut(planned_w) * self._slowdown.elasticity
        spent = float(planned_w.sum() / planner.caps_w.sum()) - 1
        if gain > _WORTH_SPEED and (self._is_no_noise(planner, planned_w) or spent > _WORTH_WATTS):
            return planned_w, f"evening out the pace, for about {gain:.2%} more speed"
        if spent < -5 * _WORTH_WATTS and gain > -_WORTH_SPEED:
            return planned_w, "leaving unspent the watts that cannot speed the job up"
        return planned_w, ""

    def _save(self, planner: Planner) -> tuple[Floats, str]:
        slowdown, bound = self._slowdown, self._config.max_slowdown
        slowdown.see_lead(float(self._pace.lateness.max() - self._pace.lateness.mean()))
        if slowdown.error > _BLIND:
            return planner.caps_w, ""
        room = math.log1p(bound) - max(0.0, slowdown.slowdown)
        planned_w = planner.thriftiest_w(room, slowdown.elasticity, slowdown.crowding)
        saved = 1 - float(planned_w.sum() / planner.caps_w.sum())
        now = f"slowdown is {math.expm1(slowdown.slowdown):.2%} with {bound:.2%} allowed"
        # Just after a move, the slowdown is known from few steps, and temperatures still drift.
        doubt = max(0.0005, bound / 50, 2 * math.sqrt(slowdown.noise / self._landed_steps))
        doubt += _DRIFT / self._landed_steps
        if room < -doubt:
            return np.maximum(planned_w, planner.caps_w), f"backing off, as {now}"
        if saved > 1.5 * _WORTH_WATTS and (room > doubt or not self._is_tuned):
            return planned_w, f"saving power, as {now}"
        even_w = planner.thriftiest_w(0.0, slowdown.elasticity, slowdown.crowding)
        if even_w.sum() < (1 - _WORTH_WATTS) * planner.caps_w.sum() and self._is_no_noise(
            planner, even_w
        ):
            return planned_w, f"evening out the pace, and {now}"
        return planned_w, ""

    def _is_no_noise(self, planner: Planner, planned_w: Floats) -> bool:
        """Whether the differences that the plan would even out are more than chance gives."""
        pace = self._pace
        change = (planner.lateness(planned_w) - pace.lateness) / self._boldness
        moved = np.abs(planned_w - planner.caps_w) > 1e-6
        if not moved.any():
            return False
        if (self._heating & (pace.lateness > np.sqrt(pace.doubt))).any():
            return True
        sizes = change[moved] ** 2 / pace.doubt[moved]
        count = len(sizes)
        return bool(
            sizes.max() > pace.chance**2 or sizes.sum() > count + 4 * math.sqrt(2 * count) + 4
        )

    def _damp(self, move_w: Floats) -> None:
        """A move that mostly undoes the last one makes the next smaller and later."""
        last_w = self._last_move_w
        undone = -float(move_w @ last_w) / max(float(last_w @ last_w), 1e-9)
        self._boldness = (
            max(0.125, self._boldness / 2) if undone > 0.6 else min(1.0, self._boldness * 1.5)
        )

    def _describe(self, move_w: Floats) -> str:
        ends = dict.fromkeys((int(move_w.argmax()), int(move_w.argmin())))
        named = ", ".join(f"{self._gpus[index].id} {move_w[index]:+.0f} W" for index in ends)
        return f"{named}, {round(move_w.sum()):+d} W in all"
