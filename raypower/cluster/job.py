"""The coordinator's record of one `fit()`, across its attempts."""

from collections import deque

from raypower.cluster.attempt import Attempt
from raypower.cluster.messages import Batch, Heartbeat, JobSpec, Outcome
from raypower.control.ledger import Ledger

_DRIVER_SILENCE_S = 10.0
_DECISIONS_KEPT = 20
_ATTEMPTS_KEPT = 4


class Job:
    def __init__(self, spec: JobSpec, ledger: Ledger, now_s: float) -> None:
        self.spec = spec
        self.attempts: dict[str, Attempt] = {}
        self.restarts = 0
        # (step, reason)
        self.decisions: deque[tuple[int, str]] = deque(maxlen=_DECISIONS_KEPT)
        self._ledger = ledger
        self._outcome: Outcome | None = None
        self._driver_heard_s = now_s

    def hear_driver(self, outcome: Outcome | None, now_s: float) -> None:
        self._driver_heard_s = now_s
        self._outcome = self._outcome or outcome

    def hear_worker(self, heartbeat: Heartbeat, batch: Batch, now_s: float) -> Attempt:
        attempt = self.attempts.get(batch.worker.attempt)
        if attempt is None:
            self.restarts += bool(self.attempts)
            for old in list(self.attempts.values())[: 1 - _ATTEMPTS_KEPT]:
                self.attempts.pop(old.id).end()
            attempt = Attempt(batch.worker, self._ledger, now_s)
            self.attempts[attempt.id] = attempt
        self.decisions.extend((d.step, d.reason) for d in attempt.hear(heartbeat, batch, now_s))
        return attempt

    def current(self) -> Attempt | None:
        """The newest attempt, preferring one that has not ended."""
        newest_first = reversed(self.attempts.values())
        return max(newest_first, key=lambda attempt: not attempt.ended, default=None)

    def outcome(self, now_s: float) -> Outcome | None:
        """How it ended, if it has. A killed driver says nothing, so its silence must."""
        if self._outcome:
            return self._outcome
        if now_s - self._driver_heard_s < _DRIVER_SILENCE_S:
            return None
        return None if any(a.is_live(now_s) for a in self.attempts.values()) else "stopped"

    def phase(self, now_s: float) -> str:
        if outcome := self.outcome(now_s):
            return outcome
        attempt = self.current()
        if attempt and attempt.ended:
            return "between-attempts"
        if attempt is None or attempt.verdict is None:
            return "starting"
        if not attempt.verdict.controlled:
            return "observing"
        return "warming-up" if (attempt.step or 0) < attempt.config.warmup_steps else "balancing"

    def warnings(self) -> list[str]:
        attempt = self.current()
        if attempt is None:
            return []
        if attempt.verdict and attempt.verdict.problem:
            return [f"no caps are controlled: {attempt.verdict.problem}"]
        warnings = [attempt.advice] if attempt.advice else []
        config = self.spec.config
        if config.mode == "gpu-red" and "max_slowdown" in config.model_fields_set:
            warnings.append("the lit-silicon policy evens out the pace, and ignores max_slowdown")
        return warnings + [r.device.error for r in attempt.ranks.values() if r.device.error]
