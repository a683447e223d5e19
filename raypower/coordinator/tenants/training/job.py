"""The coordinator's record of one `fit()`, across its attempts."""

import hashlib
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np

import raypower
from raypower.arrays import Floats
from raypower.budget.ledger import Ledger
from raypower.config import Config, ConfigError
from raypower.control.tenant_controller import TenantController
from raypower.coordinator import change_log
from raypower.coordinator.nodes import Site
from raypower.coordinator.store import WarmStart
from raypower.coordinator.tenants.training.attempt import Attempt
from raypower.coordinator.tenants.training.steering import Steering
from raypower.measure.diagnosis import diagnose
from raypower.measure.sample import Sample
from raypower.measure.window import StepWindow
from raypower.protocol.grants import Seat
from raypower.protocol.messages import (
    Announcement,
    Assignment,
    Changes,
    JobSpec,
    Outcome,
    Verdict,
    WorkerGroup,
)
from raypower.report.recorder import Recorder

DRIVER_SILENCE_S = 10.0
_DECISIONS_KEPT = 20
# The first format of the run record that has samples with no step.
_FORMAT_WITH_SENSORS = 2
_SAME_CAPS = {"gpu-realloc", "cpu-slosh"}
# These have no bearing on where a job's caps settle.
_INCIDENTAL_SETTINGS = {"name", "require_control", "warmup_steps", "prove", "proof_block_s"}


class Job:
    """Takes control once every rank's device is held, or only observes and says why.

    `warm_starts` are shared with other jobs. Under an administrator's budgets, whoever has the tree
    gives a new `steering` its shares.
    """

    def __init__(
        self,
        spec: JobSpec,
        changes: Changes,
        ledger: Ledger,
        warm_starts: MutableMapping[str, WarmStart],
        now_s: float,
    ) -> None:
        self.spec, self.changes = spec, changes
        self.attempt: Attempt | None = None
        self.steering: Steering | None = None
        self.restarts = 0
        self.decisions: deque[dict[str, Any]] = deque(maxlen=_DECISIONS_KEPT)
        self.recorder = Recorder()
        self.driver = Announcement(job=spec)
        self.proof: dict[str, Any] | None = None
        self._ledger = ledger
        self._warm_starts = warm_starts
        self._past: deque[str] = deque(maxlen=64)
        self.driver_heard_s = now_s
        self.has_driver = False
        # Why this release cannot use the job's settings, if it cannot.
        self.unusable: str | None = None
        self._configure()

    @property
    def is_frozen(self) -> bool:
        """A paused job's next attempt is still brought under its budget."""
        attempt = self.attempt
        return self.changes.paused and bool(attempt and (attempt.verdict or attempt.inherited))

    def hear_driver(self, announcement: Announcement, now_s: float) -> None:
        self.driver = announcement
        self.driver_heard_s = now_s
        self.has_driver = True
        if announcement.outcome:
            self.end_attempt(now_s)

    def hear_crew(
        self, site: Site, group: WorkerGroup, now_s: float
    ) -> tuple[Assignment, dict[Seat, float]]:
        """Returns the group's orders, and the caps wanted for it."""
        # A node that was cut off can tell of an attempt that this coordinator never knew.
        is_old = self.attempt and self.attempt.id != group.attempt
        if group.attempt in self._past or (is_old and any(m.ended for m in group.members)):
            return Assignment(verdict=Verdict(controlled=False)), {}
        attempt = self._attempt_of(group, now_s)
        samples = attempt.hear(site, group, now_s)
        self._judge(attempt, site, group, now_s)
        self.recorder.add_energy(attempt.meter.take_j())
        for sample in samples:
            self._follow(attempt, sample, now_s)
            self.recorder.see(sample, attempt.window, self._baseline_w, now_s)
        if self.recorder.is_overdue(now_s):
            self.record_sensors(now_s)
        steering, wanted_w = self.steering, {}
        if steering and not self.is_frozen:
            wanted_w = steering.wanted_w(site.key, (member.rank for member in group.members))
        borrow = bool(steering and steering.borrows(site.key))
        return attempt.orders(self.changes.turn, self.config.mode != "observe", borrow), wanted_w

    def record_sensors(self, now_s: float) -> None:
        """Put the energy so far on record, where no step has done that."""
        is_readable = self.driver.record_format >= _FORMAT_WITH_SENSORS
        if is_readable and self.attempt and self.attempt.has_all_ranks:
            self.recorder.see_sensors(self.attempt.sensed(), self._baseline_w, now_s)

    def tend(self, now_s: float) -> None:
        # Silence alone ends nothing: the job may well be running, under its budget.
        if self.driver.outcome or (
            self.outcome(now_s) and self.steering and self.steering.is_let_go
        ):
            self.end_attempt(now_s)
        elif self.steering and not self.is_frozen and (why := self.steering.tend(now_s)):
            self.settle(why, now_s)

    def settle(self, reason: str, now_s: float) -> None:
        """Whatever has changed the controller's caps, they are now wanted for this reason."""
        if self.steering and self.attempt and (caps_w := self.steering.settle()) is not None:
            self._note(reason, caps_w, now_s)

    def change(self, changes: Changes, cause: str, now_s: float) -> None:
        """The caller has checked and saved them."""
        before = self.config
        terms = self._terms()
        bids = changes.turn != self.changes.turn
        steering = self.steering
        self.changes = changes
        self._configure()
        for term, value in self._terms().items():
            if value != terms[term]:
                change_log.note(f"{term} of {self._label}: {terms[term]} -> {value}", cause)
        if self.attempt and (bids or self.config.mode != before.mode):
            keeps = steering and {before.mode, self.config.mode} == _SAME_CAPS
            if self.config.mode == "observe" or bids:
                self._let_go("the mode is now observe", now_s)
                self.attempt.verdict, self.attempt.inherited = None, False
            elif steering:
                steering.close()
                self._steer(self.attempt, steering.controller.tuned_w if keeps else None, now_s)
        elif steering and self.config.budget_w != before.budget_w:
            steering.set_budget(self.config)
        if not self.is_frozen:
            self.settle("the job's settings have changed", now_s)

    def end_attempt(self, now_s: float) -> None:
        if self.steering and self.steering.controller.has_shares:
            tuned_w = self.steering.controller.tuned_w.round().tolist()
            ids = (gpu.id for gpu in self.steering.gpus)
            # Last, as the oldest are the first to be dropped.
            self._warm_starts.pop(self._warm_start_key, None)
            self._warm_starts[self._warm_start_key] = WarmStart(
                caps_w=dict(zip(ids, tuned_w, strict=True)),
                baseline_w=float(self.steering.controller.baseline_w.sum()),
            )
        if self.steering and self.attempt:
            self.attempt.unspent_slowdown = self.steering.controller.unspent_slowdown
        self._let_go("the workers have exited", now_s)
        if self.attempt:
            self.attempt.ended = True

    def outcome(self, now_s: float) -> Outcome | None:
        """How it ended, if it has. A killed driver says nothing, so its silence must."""
        if self.driver.outcome or now_s - self.driver_heard_s < DRIVER_SILENCE_S:
            return self.driver.outcome
        return None if self.attempt and self.attempt.is_live(now_s) else "stopped"

    def phase(self, now_s: float) -> str:
        attempt = self.attempt
        if outcome := self.outcome(now_s):
            return outcome
        if attempt and attempt.ended:
            return "between-attempts"
        if attempt is None or attempt.verdict is None:
            return "starting"
        if not attempt.verdict.controlled or attempt.problem:
            return "observing"
        if self.changes.paused:
            return "paused"
        return "warming-up" if (attempt.step or 0) < self.config.warmup_steps else "balancing"

    def diagnosis(self) -> dict[str, Any] | None:
        if not self.attempt or self.attempt.problem:
            return None
        devices = sorted(self.attempt.devices.items())
        nominal_mhz = [device.telemetry.nominal_mhz for _, device in devices]
        slowdown = self.attempt.unspent_slowdown
        if self.steering:
            slowdown = self.steering.controller.unspent_slowdown
        elif slowdown is None:
            slowdown = self.config.max_slowdown
        return diagnose(self.attempt.window.summary(), nominal_mhz, slowdown)

    def warnings(self, now_s: float) -> list[str]:
        attempt = self.attempt
        if attempt is None:
            return []
        if problem := attempt.problem or (attempt.verdict and attempt.verdict.problem):
            return [
                f"the job only observes{', within its budget' * bool(self.steering)}: {problem}"
            ]
        warnings = self.steering.advice(self.is_frozen) if self.steering else []
        if self.config.mode == "observe" and (self.config.budget_w or self.config.node_budget_w):
            warnings.append("observe mode keeps no budget; for that, set mode to gpu-realloc")
        control = attempt.control
        # Before its first steps every job is budget-only, which is no cause for a warning.
        has_stalled = attempt.has_steps and attempt.lacks_steps()
        if has_stalled:
            warnings.append("its steps have stopped, so its caps stay as they were last tuned")
        elif control.remedy and (attempt.is_uniform or attempt.lacks_steps()):
            warnings.append(f"its control is only {control.kind.value}, as {control.reason}")
        if attempt.has_steps and (unread := attempt.meter.unread):
            warnings.append(
                f"{unread} of its GPUs give no power reading, so its energy counts them at the "
                "others' mean"
            )
        warnings += [device.error for device in attempt.devices.values() if device.error]
        for site in {rank.site.key: rank.site for rank in attempt.ranks.values()}.values():
            warnings += site.warnings
        return list(dict.fromkeys(warnings))[:_DECISIONS_KEPT]

    @property
    def _baseline_w(self) -> Floats | None:
        return self.steering.controller.baseline_w if self.steering else None

    def _follow(self, attempt: Attempt, sample: Sample, now_s: float) -> None:
        if self.steering is None or self.is_frozen or attempt.problem:
            return
        if self.steering.set_uniform(attempt.is_uniform):
            control = attempt.control
            self.settle(f"its control is now {control.kind.value}, as {control.cause}", now_s)
        if decision := self.steering.observe(sample):
            self.settle(decision.reason, now_s)

    @property
    def _warm_start_key(self) -> str:
        settings = self.config.model_dump_json(exclude=_INCIDENTAL_SETTINGS)
        return f"{self.spec.name} ({hashlib.sha256(settings.encode()).hexdigest()[:12]})"

    @property
    def _label(self) -> str:
        return f"job {self.spec.name!r} ({self.spec.id})"

    def _terms(self) -> dict[str, str]:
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

    def _attempt_of(self, group: WorkerGroup, now_s: float) -> Attempt:
        if self.attempt is None or self.attempt.id != group.attempt:
            if self.attempt:
                self.end_attempt(now_s)
                self._past.append(self.attempt.id)
                self.restarts += 1
            self.attempt = Attempt(group, StepWindow(self.config.aggregate), now_s)
        return self.attempt

    def _judge(self, attempt: Attempt, site: Site, group: WorkerGroup, now_s: float) -> None:
        turn, told = self.changes.turn, group.verdict
        if attempt.ended:
            self.end_attempt(now_s)
            return
        if attempt.verdict and not attempt.verdict.controlled:
            return
        if told and told.turn == turn and not attempt.verdict:
            attempt.inherited |= told.controlled
        if not (attempt.verdict or self.steering):
            attempt.inherited |= _trains_on_moved_caps(site, group, attempt.owner(turn))
        problem = self._problem(attempt, site, group)
        if problem or self.config.mode == "observe":
            self._give_up(attempt, problem, now_s)
            return
        if self.steering is None:
            self._steer(attempt, None, now_s)
        if self.steering and attempt.problem and self.steering.controller.untune():
            self.settle(f"back to the baseline: {attempt.problem}", now_s)
        if attempt.verdict or not (steering := self.steering):
            return
        fits = steering.controller.has_shares and not any(
            map(steering.shortfall_w, steering.budgets)
        )
        fits = fits and not (self.config.require_control and steering.under_floor())
        if attempt.inherited or fits:
            attempt.verdict = Verdict(controlled=True, turn=turn)
            terms = ", ".join(f"{term} {value}" for term, value in self._terms().items())
            change_log.note(f"{self._label} is under control, with {terms}", "its GPUs are held")

    def _problem(self, attempt: Attempt, site: Site, group: WorkerGroup) -> str | None:
        if self.unusable or self.config.mode == "observe":
            return self.unusable
        if group.verdict and group.verdict.turn == self.changes.turn and group.verdict.problem:
            return group.verdict.problem
        # Once under control, a job rides out a keeper's absence with its caps as they are.
        # A new coordinator and a new agent know only from its steps that a job is under way.
        is_new = not (attempt.verdict or attempt.inherited or attempt.has_steps)
        if site.keeper_failure and is_new:
            return site.keeper_failure
        if site.budget_id and self._ledger.budget_id is None:
            return (
                f"{site.host} keeps caps for budgets that this coordinator has no record of; "
                "run `raypower up CONFIG`, or `raypower down --force`"
            )
        owner = attempt.owner(self.changes.turn)
        for member in group.members:
            if member.device is None:
                return (
                    f"rank {member.rank} has no GPU; give the trainer GPUs, "
                    'or set devices="simulated" to try raypower without'
                )
            if refusal := site.refused.get((owner, member.device)):
                return f"rank {member.rank}: {refusal}"
        # A budget in force lasts until a worker exits, even if nothing can be measured.
        is_bounded = self.config.budget_w or self.config.node_budget_w or self.config.max_cap_w
        return None if is_bounded and (attempt.verdict or attempt.inherited) else attempt.problem

    def _steer(self, attempt: Attempt, start_w: Floats | None, now_s: float) -> None:
        owner = attempt.owner(self.changes.turn)
        if (gpus := attempt.held_gpus(owner)) is None:
            self.steering = None
            return
        warm = self._warm_starts.get(self._warm_start_key)
        learned_under_w = None
        if self.steering is None and attempt.inherited:
            start_w = attempt.held_w()
        elif self.steering is None and warm and warm.caps_w.keys() == {gpu.id for gpu in gpus}:
            start_w = np.array([warm.caps_w[gpu.id] for gpu in gpus])
            learned_under_w = warm.baseline_w
        sites = {rank.site.key: rank.site for rank in attempt.ranks.values()}
        try:
            controller = TenantController(self.config, gpus, start_w, learned_under_w)
            self.steering = Steering(owner, self.config, gpus, sites, self._ledger, controller)
        except ConfigError as error:
            self._give_up(attempt, str(error), now_s)
            return
        if self._ledger.budget_id is None:
            self.steering.controller.set_shares(())
            self.settle(self.opening(), now_s)

    def opening(self) -> str:
        """The reason for a steering's first caps."""
        resumed = self.steering and self.steering.controller.is_resumed
        return f"{self.config.mode} {'goes on from what was learned' if resumed else 'begins'}"

    def _give_up(self, attempt: Attempt, problem: str | None, now_s: float) -> None:
        attempt.verdict = Verdict(controlled=False, problem=problem, turn=self.changes.turn)
        if problem and not self.steering:
            change_log.note(f"{self._label} only observes", problem)
        self._let_go(problem or "the mode is observe", now_s)

    def _let_go(self, why: str, now_s: float) -> None:
        if self.steering:
            self.proof = self.steering.controller.proof or self.proof
            self.steering.close()
            self.steering = None
            to = "pass to the cluster" if self._ledger.budget_id else "go back as found"
            change_log.note(f"{self._label} is no longer steered, and its caps {to}", why)
            self._note(f"the caps {to}: {why}", None, now_s)

    def _note(self, reason: str, caps_w: Floats | None, now_s: float) -> None:
        step = (self.attempt and self.attempt.step) or 0
        self.decisions.append({"step": step, "reason": reason})
        self.recorder.note_change(step, reason, caps_w, now_s)


def _trains_on_moved_caps(site: Site, group: WorkerGroup, owner: str) -> bool:
    """That shows an earlier coordinator's control, also to an agent that has lost its verdict."""
    holds = (site.device(m.device).hold for m in group.members if m.steps or m.problem)
    return any(hold and hold.owner == owner and hold.high_w != hold.found_w for hold in holds)
