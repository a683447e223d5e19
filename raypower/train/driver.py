"""The driver's part in a job: telling the coordinator that it runs, and keeping its record."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from raypower import actors
from raypower.coordinator.actor import start_coordinator
from raypower.protocol.messages import Announcement, JobSpec, RecordUpdate, pack, unpack
from raypower.protocol.state import Outcome
from raypower.report.record import FORMAT
from raypower.train.record_keeping import StoredRecord

log = logging.getLogger("raypower")

_PERIOD_S = 2.0
_END_WAIT_S = 20.0


@contextmanager
def announced(job: JobSpec, run_config: Any) -> Iterator[None]:
    """Keep the job known to a coordinator, starting one if need be, and log its warnings."""
    # As `fit()` would, a moment later. Ray must not be initialised from a background thread.
    if not ray.is_initialized():
        ray.init()
    announcer = _Announcer(job, run_config)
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
    def __init__(self, job: JobSpec, run_config: Any) -> None:
        super().__init__(name="raypower-announcer", daemon=True)
        self._word = Announcement(job=job, record_format=FORMAT)
        self._run_config = run_config
        self._coordinator = actors.Link(start_coordinator)
        self._record: StoredRecord | None = None
        self._outcome: Outcome = "stopped"
        self._finished = threading.Event()
        self._logged: set[str] = set()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._finished.set()
        self.join(_END_WAIT_S)

    def run(self) -> None:
        with self._recording():
            self._record = StoredRecord(self._word.job, self._run_config)
            self._word.record = self._record.place
        self._announce()
        while not self._finished.wait(_PERIOD_S):
            self._announce()
        self._word.outcome = self._outcome
        self._announce()
        if self._record:
            with self._recording():
                self._word.summary = self._record.end(self._outcome)
                place = self._record.place
                more = (
                    f"download {place}, for `raypower report`"
                    if "://" in place
                    else f"raypower report {place}"
                )
                self._say(f"{self._word.summary} For more: {more}")
            self._call()

    def _announce(self) -> None:
        update = self._call()
        if self._record:
            with self._recording():
                self._record.add(update.lines, last=self._word.outcome is not None)
        self._word.received = update.last
        self._word.changes = update.changes or self._word.changes
        for warning in update.warnings:
            self._say(warning)

    def _call(self) -> RecordUpdate:
        warnings = []
        # After `ray.shutdown()`, a call would start a new cluster.
        if ray.is_initialized():
            try:
                return unpack(self._coordinator.call("announce", pack(self._word)), RecordUpdate)
            except Exception as error:
                warnings = [f"the coordinator does not answer: {actors.cause_of(error)}"]
        return RecordUpdate(warnings=warnings, last=self._word.received)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._say(f"the run record cannot be kept: {actors.cause_of(error)}")

    def _say(self, text: str) -> None:
        if text not in self._logged and len(self._logged) < 1000:
            self._logged.add(text)
            job = self._word.job
            label = " (simulated GPUs)" if job.settings.get("devices") == "simulated" else ""
            # A warning, as Python shows nothing less unless logging is set up.
            log.warning("raypower: job %r%s: %s", job.name, label, text)
