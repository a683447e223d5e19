"""The driver's part in a job: telling the coordinator that it runs, and how it ended."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from raypower.cluster import actors
from raypower.cluster.coordinator import start_coordinator
from raypower.cluster.messages import JobSpec, Outcome

log = logging.getLogger("raypower")

_PERIOD_S = 2.0
_END_WAIT_S = 10.0


@contextmanager
def announced(job: JobSpec) -> Iterator[None]:
    """Keep the job known to a coordinator, starting one if need be, and log its warnings."""
    # As `fit()` would, a moment later. Ray must not be initialised from a background thread.
    if not ray.is_initialized():
        ray.init()
    announcer = _Announcer(job)
    announcer.start()
    outcome: Outcome = "stopped"
    try:
        yield
        outcome = "finished"
    except Exception:
        outcome = "failed"
        raise
    finally:
        announcer.finish(outcome)


class _Announcer(threading.Thread):
    def __init__(self, job: JobSpec) -> None:
        super().__init__(name="raypower-announcer", daemon=True)
        self._job = job
        self._coordinator = actors.Link(start_coordinator)
        self._outcome: Outcome | None = None
        self._finished = threading.Event()
        self._logged: set[str] = set()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._finished.set()
        self.join(_END_WAIT_S)

    def run(self) -> None:
        self._announce(None)
        while not self._finished.wait(_PERIOD_S):
            self._announce(None)
        self._announce(self._outcome)

    def _announce(self, outcome: Outcome | None) -> None:
        # After `ray.shutdown()`, a call would start a new cluster.
        if not ray.is_initialized():
            return
        try:
            warnings = self._coordinator.call("announce", self._job, outcome)
        except Exception as error:
            warnings = [f"the coordinator does not answer ({type(error).__name__})"]
        label = " (simulated GPUs)" if self._job.config.devices == "simulated" else ""
        for warning in warnings:
            if warning not in self._logged:
                self._logged.add(warning)
                log.warning("raypower: job %r%s: %s", self._job.name, label, warning)
