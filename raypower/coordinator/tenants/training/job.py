"""One `fit()`, across its attempts, as a tenant. `lifecycle.py` has its states."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import raypower
from raypower.arrays import Floats
from raypower.budget.allocation import Demand
from raypower.budget.ledger import Ledger
from raypower.config import Config, ConfigError
from raypower.control import Gpu
from raypower.coordinator import change_log
from raypower.coordinator.metering import Tally
from raypower.coordinator.nodes import NodeState
from raypower.coordinator.tenants.tenant import UNLIMITED, Shares
from raypower.coordinator.tenants.training import lifecycle
from raypower.coordinator.tenants.training.attempt import Attempt
from raypower.coordinator.tenants.training.cuts import Cuts
from raypower.coordinator.tenants.training.forced_cut import ForcedCut
from raypower.coordinator.tenants.training.lifecycle import Event, State
from raypower.coordinator.tenants.training.obstacles import find_obstacle
from raypower.coordinator.tenants.training.steering import CapChange, Start, Steering
from raypower.coordinator.tenants.training.warm_starts import WarmStarts
from raypower.measure.lateness import MeasuredStep
from raypower.measure.saving import Saving
from raypower.measure.window import StepWindow
from raypower.protocol.grants import Seat
from raypower.protocol.ids import Owner
from raypower.protocol.messages import (
    Announcement,
    Assignment,
    Changes,
    JobSpec,
    Verdict,
    WorkerGroup,
)
from raypower.protocol.state import DecisionState, Outcome
from raypower.report.recorder import Recorder

# A driver announces itself every 2 s. One that has not for this long may have been killed.
DRIVER_SILENCE_S = 10.0
_DECISIONS_KEPT = 20
_PAST_ATTEMPTS_KEPT = 64
# The first format of the run record that has samples with no step.
_FORMAT_WITH_SENSORS = 2
# A change between these modes keeps the tuned caps.
_MODES_WITH_SAME_CAPS = {"gpu-realloc", "cpu-slosh"}


class Job:
    """Takes control once every rank's GPU is held, or only observes and says why.

    It has an `attempt` in every state but the first, and `steering` in FITTING and CONTROLLED.
    """

    def __init__(
        self,
        spec: JobSpec,
        changes: Changes,
        ledger: Ledger,
        warm_starts: WarmStarts,
        now_s: float,
    ) -> None:
        self.spec = spec
        self.changes = changes
        self.state = State.AWAITING_WORKERS
        # When it last came into the states of `lifecycle.STARTING`.
        self.starting_since_s = now_s
        self.attempt: Attempt | None = None
        self.steering: Steering | None = None
        self.restarts = 0
        self.decisions: deque[DecisionState] = deque(maxlen=_DECISIONS_KEPT)
        self.energy = Tally()
        self._recorded_j = 0.0
        self.recorder = Recorder()
        self.driver = Announcement(job=spec)
        self.ticked_s = now_s
        self.driver_heard_s = now_s
        self.has_driver = False
        # Why this release cannot use the job's settings, if it cannot.
        self.unusable: str | None = None
        self._last_proof: dict[str, Any] | None = None
        # What its earlier steerings saved.
        self._past_saving = Saving()
        self.cuts = Cuts()
        self._has_stale_shares = False
        self._ledger = ledger
        self._warm_starts = warm_starts
        self._past_attempts: deque[str] = deque(maxlen=_PAST_ATTEMPTS_KEPT)
        self._configure()

    @property
    def is_frozen(self) -> bool:
        """A pause freezes caps only once they are under control, and so under the job's budget."""
        if not self.changes.paused or self.attempt is None:
            return False
        return self.attempt.verdict is not None or self.attempt.inherited

    @property
    def proof(self) -> dict[str, Any] | None:
        return self.steering.proof if self.steering else self._last_proof

    @property
    def saving(self) -> dict[str, Any] | None:
        """What its attempts have saved under this coordinator, or None if that is not known."""
        current = self.steering.saving if self.steering else Saving()
        return self._past_saving.plus(current).fields()

    def outcome(self, now_s: float) -> Outcome | None:
        """How it ended, if it has. A killed driver says nothing, so its silence must."""
        if self.driver.outcome or now_s - self.driver_heard_s < DRIVER_SILENCE_S:
            return self.driver.outcome
        return None if self.attempt and self.attempt.is_live(now_s) else "stopped"

    # As a `Tenant`

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def is_simulated(self) -> bool:
        return self.attempt is not None and self.attempt.is_simulated

    @property
    def has_shares(self) -> bool:
        if self._cut:
            return self._cut.has_shares
        return self.steering is not None and self.steering.has_shares and not self._has_stale_shares

    def devices(self) -> Collection[str]:
        if self.attempt is None or self.state is State.ATTEMPT_ENDED:
            return ()
        return [rank.device_id for rank in self.attempt.ranks.values() if rank.device_id]

    def demand(self, places: Mapping[str, int], now_s: float) -> Demand | None:
        steering = self._cut or self._unfrozen_steering
        return steering.demand(places) if steering else None

    def take_shares(self, shares: Shares, now_s: float) -> None:
        steering = self._unfrozen_steering
        # What a forced cut is given, the controller does not hear of.
        self._has_stale_shares = steering is None
        if steering:
            self._record(steering.take_shares(shares.limits), now_s)
        elif self._cut:
            self._record(self._cut.take_shares(shares.caps_w), now_s)

    def wanted_w(self, node: NodeState) -> dict[Seat, float]:
        steering = self._unfrozen_steering
        ranks = self.attempt.ranks_just_heard(node) if self.attempt else None
        if self._cut and ranks:
            return self._cut.wanted_w(ranks)
        return steering.wanted_w(node.key, ranks) if steering and ranks else {}

    # What happens to it

    def on_announcement(self, announcement: Announcement, now_s: float) -> None:
        self.driver = announcement
        self.driver_heard_s = now_s
        self.has_driver = True
        if announcement.outcome:
            self.end_attempt(now_s)

    def on_energy(self, tally: Tally | None) -> None:
        """The record's count only rises, so a correction downwards waits for later energy."""
        if tally:
            self.energy = tally
            self.recorder.add_energy(max(0.0, tally.energy_j - self._recorded_j))
            self._recorded_j = max(tally.energy_j, self._recorded_j)

    def on_workers(self, node: NodeState, group: WorkerGroup, now_s: float) -> Assignment:
        """Take the news of its workers on one node. Returns what that node is to do for them."""
        if self._is_of_past_attempt(group):
            return Assignment(verdict=Verdict(controlled=False))
        if self.attempt is None or self.attempt.id != group.attempt:
            self._begin_attempt(group, now_s)
        attempt = self.attempt
        assert attempt
        steps = attempt.on_workers(node, group, now_s)
        if attempt.ended:
            self.end_attempt(now_s)
        elif self.state in lifecycle.HOLDING:
            self._seek_control(attempt, node, group, now_s)
        for step in steps:
            self._on_step(attempt, step, now_s)
        if self.recorder.is_overdue(now_s):
            self.record_sensors(now_s)
        return Assignment(
            owner=str(self._owner(attempt)) if self.state in lifecycle.HOLDING else None,
            borrow=self.steering is not None and self.steering.loans.borrows(node.key),
            verdict=attempt.verdict,
        )

    def on_changes(self, changes: Changes, cause: str, now_s: float) -> None:
        """The caller has checked and saved them."""
        before = self.config
        terms_before = self._terms()
        asks_afresh = changes.turn != self.changes.turn
        self.changes = changes
        self._configure()
        if not self.is_frozen:
            self.cuts.end_force()
        for term, value in self._terms().items():
            if value != terms_before[term]:
                change_log.note(f"{term} of {self._label}: {terms_before[term]} -> {value}", cause)
        has_new_mode = self.config.mode != before.mode
        if asks_afresh or (has_new_mode and self.config.mode == "observe"):
            self._withdraw_verdict(now_s)
        elif self.steering and self.attempt and has_new_mode:
            keeps_caps = {before.mode, self.config.mode} == _MODES_WITH_SAME_CAPS
            start = Start(self.steering.tuned_w if keeps_caps else None)
            self._close_steering(self.steering)
            self._steer(self.attempt, start, now_s)
        elif self.steering and self.config.budget_w != before.budget_w:
            self.steering.set_budget(self.config, self.cuts.window_w)
        steering = self._unfrozen_steering
        if steering:
            self._record(steering.commit_caps("the job's settings have changed"), now_s)

    def set_window(self, limit_w: float, now_s: float) -> None:
        """The lowest limit of its windows that apply now, which is infinite if none does."""
        if limit_w == self.cuts.window_w:
            return
        self.cuts.window_w = limit_w
        if self.steering:
            self.steering.set_budget(self.config, limit_w)
        steering = self._unfrozen_steering
        if steering:
            self._record(steering.commit_caps("a window has changed its budget"), now_s)

    def follow_force(self, forced_w: float | None, devices: frozenset[str], now_s: float) -> None:
        """While it is paused, only a forced budget cuts it: its own, or one over these GPUs."""
        if self.is_frozen and self.steering and self.attempt:
            change = self.cuts.follow_force(self.attempt, self.steering, forced_w, devices, now_s)
            self._record(change, now_s)

    def tick(self, now_s: float) -> None:
        self.ticked_s = now_s
        # Silence alone ends nothing: the job may well be running, under its budget.
        was_killed = self.outcome(now_s) and self.steering and self.steering.is_let_go
        steering = self._unfrozen_steering
        if self.driver.outcome or was_killed:
            self.end_attempt(now_s)
        elif steering:
            self._record(steering.tick(now_s), now_s)

    def end_attempt(self, now_s: float) -> None:
        if self.attempt is None:
            return
        if self.steering:
            self.attempt.unspent_slowdown = self.steering.unspent_slowdown
            if self.steering.has_shares:
                self._warm_starts.keep(self.spec.name, self.config, self.steering.warm_start())
        self._stop_steering("the workers have exited", now_s)
        self.attempt.ended = True
        self._on(Event.WORKERS_EXITED, now_s)

    def record_sensors(self, now_s: float) -> None:
        """Put the energy so far on record, where no step has done that."""
        is_readable = self.driver.record_format >= _FORMAT_WITH_SENSORS
        if is_readable and self.attempt and self.attempt.has_all_ranks:
            self.recorder.see_sensors(self.attempt.sensed(), self._baseline_w, now_s)

    # From one state to the next

    def _on(self, event: Event, now_s: float) -> None:
        if self.state not in lifecycle.STARTING:
            self.starting_since_s = now_s
        self.state = lifecycle.after(self.state, event)

    def _begin_attempt(self, group: WorkerGroup, now_s: float) -> None:
        if self.attempt:
            self.end_attempt(now_s)
            self._past_attempts.append(self.attempt.id)
            self.restarts += 1
        self.attempt = Attempt(group, StepWindow(self.config.aggregate), now_s)
        self._on(Event.WORKERS_STARTED, now_s)

    def _seek_control(
        self, attempt: Attempt, node: NodeState, group: WorkerGroup, now_s: float
    ) -> None:
        """Go as far towards CONTROLLED as this node's news allows, or give control up."""
        owner = self._owner(attempt)
        if self.state in lifecycle.STARTING:
            attempt.inherited |= _was_told_it_is_controlled(group, owner)
        if self.state is State.CLAIMING:
            attempt.inherited |= _trains_on_moved_caps(node, group, owner)
        if self.config.mode == "observe":
            self._give_up_control(attempt, self.unusable, now_s)
            return
        has_budgets = self._ledger.budget_id is not None
        config = self.cuts.with_window_as_budget(self.config)
        obstacle = find_obstacle(attempt, owner, config, node, group, has_budgets)
        if obstacle:
            self._give_up_control(attempt, obstacle, now_s)
            return
        if self.state in (State.CLAIMING, State.RECLAIMING):
            self._steer(attempt, None, now_s)
        if self.steering and attempt.problem:
            self._record(self.steering.return_to_baseline(attempt.problem), now_s)
        if self.state is State.FITTING and (attempt.inherited or self._caps_fit()):
            attempt.verdict = Verdict(controlled=True, turn=owner.turn)
            self._on(Event.CAPS_FIT, now_s)
            terms = ", ".join(f"{term} {value}" for term, value in self._terms().items())
            change_log.note(f"{self._label} is under control, with {terms}", "its GPUs are held")

    def _steer(self, attempt: Attempt, start: Start | None, now_s: float) -> None:
        """Begin a new `steering`, if every GPU is held. With no `start`, it looks for one."""
        owner = str(self._owner(attempt))
        gpus = attempt.held_gpus(owner)
        if gpus is None:
            self.steering = None
            self._on(Event.GPU_NOT_HELD, now_s)
            return
        start = start or self._find_start(attempt, gpus)
        try:
            self.steering = Steering(owner, self.config, gpus, attempt.nodes, self._ledger, start)
        except ConfigError as error:
            self._give_up_control(attempt, str(error), now_s)
            return
        if self.cuts.window_w < math.inf:
            self.steering.set_budget(self.config, self.cuts.window_w)
        self._on(Event.GPUS_HELD, now_s)
        # With no administrator, nobody else would give it shares.
        if self._ledger.budget_id is None:
            self._record(self.steering.take_shares(UNLIMITED.limits), now_s)

    def _give_up_control(self, attempt: Attempt, problem: str | None, now_s: float) -> None:
        attempt.verdict = Verdict(controlled=False, problem=problem, turn=self.changes.turn)
        if problem and not self.steering:
            change_log.note(f"{self._label} only observes", problem)
        self._stop_steering(problem or "the mode is observe", now_s)
        self._on(Event.CONTROL_GIVEN_UP, now_s)

    def _withdraw_verdict(self, now_s: float) -> None:
        if self.attempt:
            self._stop_steering("the mode is now observe", now_s)
            self.attempt.verdict = None
            self.attempt.inherited = False
            self._on(Event.VERDICT_WITHDRAWN, now_s)

    def _stop_steering(self, why: str, now_s: float) -> None:
        if self.steering is None:
            return
        self._last_proof = self.steering.proof or self._last_proof
        self._close_steering(self.steering)
        fate = "pass to the cluster" if self._ledger.budget_id else "go back as found"
        change_log.note(f"{self._label} is no longer steered, and its caps {fate}", why)
        self._note(f"the caps {fate}: {why}", None, now_s)

    def _close_steering(self, steering: Steering) -> None:
        self._past_saving = self._past_saving.plus(steering.saving)
        steering.close()
        self.steering = None

    # The rest

    @property
    def _unfrozen_steering(self) -> Steering | None:
        return None if self.is_frozen else self.steering

    @property
    def _cut(self) -> ForcedCut | None:
        """A forced cut lasts until the job is resumed, or is steered afresh."""
        return self.cuts.forced(self.steering) if self.is_frozen else None

    @property
    def _baseline_w(self) -> Floats | None:
        return self.steering.baseline_w if self.steering else None

    @property
    def _label(self) -> str:
        return f"job {self.spec.name!r} ({self.spec.id})"

    def _owner(self, attempt: Attempt) -> Owner:
        return Owner(attempt.id, self.changes.turn)

    def _is_of_past_attempt(self, group: WorkerGroup) -> bool:
        if group.attempt in self._past_attempts:
            return True
        # A node that was cut off can tell of an attempt that this coordinator never knew.
        is_another = self.attempt is not None and self.attempt.id != group.attempt
        return is_another and any(member.ended for member in group.members)

    def _caps_fit(self) -> bool:
        steering = self.steering
        if steering is None or not steering.has_shares:
            return False
        if any(map(steering.shortfall_w, steering.budgets)):
            return False
        return not (self.config.require_control and steering.count_under_floor())

    def _find_start(self, attempt: Attempt, gpus: list[Gpu]) -> Start:
        if attempt.inherited:
            return Start(attempt.held_w())
        learned = self._warm_starts.find(self.spec.name, self.config)
        if learned and learned.caps_w.keys() == {gpu.id for gpu in gpus}:
            return Start(np.array([learned.caps_w[gpu.id] for gpu in gpus]), learned.baseline_w)
        return Start()

    def _on_step(self, attempt: Attempt, step: MeasuredStep, now_s: float) -> None:
        steering = self._unfrozen_steering
        if steering and not attempt.problem:
            self._record(steering.set_control(attempt.signal), now_s)
            self._record(steering.on_step(step), now_s)
        self.recorder.see(step.sample, attempt.window, self._baseline_w, now_s)

    def _terms(self) -> dict[str, str]:
        """What the change log follows."""
        return {
            "mode": self.config.mode,
            "budget": f"{self.config.budget_w:g} W" if self.config.budget_w else "none",
            "pause": "on" if self.changes.paused else "off",
        }

    def _configure(self) -> None:
        """A job with settings that this release cannot use only observes."""
        try:
            self.config = Config(**self.spec.settings | self.changes.settings)
            self.unusable = None
        except ConfigError as error:
            self.config = Config()
            self.unusable = (
                f"the coordinator runs raypower {raypower.__version__}, and cannot use the job's "
                f"settings ({error}); run `raypower up --replace` with the job's release"
            )

    def _record(self, change: CapChange | None, now_s: float) -> None:
        if change:
            self._note(change.reason, change.caps_w, now_s)

    def _note(self, reason: str, caps_w: Floats | None, now_s: float) -> None:
        step = (self.attempt and self.attempt.step) or 0
        self.decisions.append({"step": step, "reason": reason})
        self.recorder.note_change(step, reason, caps_w, now_s)


def _was_told_it_is_controlled(group: WorkerGroup, owner: Owner) -> bool:
    told = group.verdict
    return told is not None and told.turn == owner.turn and told.controlled


def _trains_on_moved_caps(node: NodeState, group: WorkerGroup, owner: Owner) -> bool:
    """That shows an earlier coordinator's control, also to an agent that has lost its verdict."""
    training = (member for member in group.members if member.steps or member.problem)
    holds = filter(None, (node.device(member.device).hold for member in training))
    return any(hold.owner == str(owner) and hold.high_w != hold.found_w for hold in holds)
