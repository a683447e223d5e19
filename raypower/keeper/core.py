"""The keeper's rules, apart from its process and its socket."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from raypower.control.ledger import Grant, Seat
from raypower.devices.interface import Device, DeviceError
from raypower.keeper.journal import Entry, Journal
from raypower.keeper.messages import Claim, DeviceReport, Hold, Report, Request
from raypower.keeper.process import Process

log = logging.getLogger(__name__)

# Some devices round a cap down to whole watts.
_ROUNDING_W = 1.0


class Keeper:
    """Writes caps, and takes them back.

    - It writes only claimed devices, each for one owner, between its floor and its ceiling.
    - The cap found, and each grant, are journalled before the write that they lead to.
    - When a device's worker exits, it restores the cap found, and retries until that works.
    - It refuses a grant older than the last, and caps for an owner that has ended.
    - Silence changes nothing. Nor does a restart, for workers that still run.
    """

    def __init__(
        self,
        journal_path: Path,
        open_device: Callable[[str], Device],
        is_alive: Callable[[Process], bool] = Process.is_alive,
    ) -> None:
        self._journal_path = journal_path
        self._open_device = open_device
        self._is_alive = is_alive
        self._journal = Journal.load(journal_path)
        # An earlier keeper may have died between journal and device.
        self._unwritten = set(self._journal.entries)
        self._write_errors: dict[str, str] = {}

    @property
    def holds_devices(self) -> bool:
        return bool(self._journal.entries)

    def handle(self, request: Request) -> Report:
        self._end(request.release)
        self.watch()
        refused = []
        for claim in request.claim:
            try:
                self._claim(claim)
            except (DeviceError, OSError) as error:
                refused.append((claim.seat, str(error)))
        if request.grant:
            try:
                self._accept(request.grant)
            except OSError as error:
                log.error("grant refused, as the journal cannot be written: %s", error)
            self._write_all()
        devices = {name: self._describe(name) for name in (*request.read, *self._journal.entries)}
        return Report(acknowledged=self._journal.grant, devices=devices, refused=refused)

    def watch(self) -> None:
        """Restore the devices of workers that have exited, and retry failed writes."""
        entries = self._journal.entries.items()
        self._end([Seat(e.owner, name) for name, e in entries if not self._is_alive(e.worker)])
        self._write_all()

    def _claim(self, claim: Claim) -> None:
        owner, name = claim.seat
        if entry := self._journal.entries.get(name):
            if entry.ended:
                raise DeviceError(f"{name} is not yet restored from its last job")
            if (entry.owner, entry.worker) != (owner, claim.worker):
                raise DeviceError(f"{name} is held for another worker, of job {entry.owner}")
            return
        if not self._is_alive(claim.worker):
            raise DeviceError(f"the worker on {name} has exited")
        device = self._open_device(name)
        lowest_w, highest_w = device.range_w()
        found_w = device.cap_w()
        floor_w = max(lowest_w, claim.min_cap_w or lowest_w)
        ceiling_w = min(highest_w, claim.max_cap_w or found_w)
        if floor_w > ceiling_w:
            raise DeviceError(
                f"min_cap_w and max_cap_w leave {name} no cap: "
                f"its floor would be {floor_w:g} W and its ceiling {ceiling_w:g} W"
            )
        journal = self._journal.model_copy(deep=True)
        journal.entries[name] = Entry(
            owner=owner,
            worker=claim.worker,
            found_w=found_w,
            floor_w=floor_w,
            ceiling_w=ceiling_w,
            target_w=found_w,
        )
        self._commit(journal)

    def _accept(self, grant: Grant) -> None:
        if self._journal.grant is not None and grant.id <= self._journal.grant:
            return
        journal = self._journal.model_copy(deep=True)
        journal.grant = grant.id
        changed = set()
        for (owner, name), cap_w in grant.caps_w:
            entry = journal.entries.get(name)
            if entry and entry.owner == owner and not entry.ended and math.isfinite(cap_w):
                target_w = min(max(cap_w, entry.floor_w), entry.ceiling_w)
                if target_w != entry.target_w:
                    entry.target_w = target_w
                    changed.add(name)
        self._commit(journal)
        self._unwritten |= changed

    def _commit(self, journal: Journal) -> None:
        journal.save(self._journal_path)
        self._journal = journal

    def _end(self, seats: list[Seat]) -> None:
        for owner, name in seats:
            entry = self._journal.entries.get(name)
            if entry and entry.owner == owner and not entry.ended:
                entry.ended, entry.target_w = True, entry.found_w
                self._unwritten.add(name)
                self._try_to_save()

    def _try_to_save(self) -> None:
        # A full disk must not hold up a restore, whose value is already on disk.
        try:
            self._journal.save(self._journal_path)
        except OSError as error:
            log.error("cannot update the journal: %s", error)

    def _write_all(self) -> None:
        """Cuts go first, so that the node's total never passes through a higher value."""
        for name in sorted(self._unwritten, key=self._raise_w):
            entry = self._journal.entries[name]
            try:
                self._write(name, entry.target_w)
            except DeviceError as error:
                if self._write_errors.get(name) != str(error):
                    log.error("%s; will retry", error)
                self._write_errors[name] = str(error)
                continue
            self._unwritten.remove(name)
            self._write_errors.pop(name, None)
            if entry.ended:
                log.info("%s is as found, at %g W", name, entry.found_w)
                del self._journal.entries[name]
                self._try_to_save()

    def _raise_w(self, name: str) -> float:
        with suppress(DeviceError):
            return self._journal.entries[name].target_w - self._open_device(name).cap_w()
        return 0.0

    def _write(self, name: str, target_w: float) -> None:
        device = self._open_device(name)
        if device.cap_w() == target_w:
            return
        device.set_cap_w(target_w)
        read_w = device.cap_w()
        if not target_w - _ROUNDING_W < read_w <= target_w:
            raise DeviceError(f"{name} reads {read_w:g} W after a write of {target_w:g} W")
        log.info("%s capped at %g W", name, read_w)

    def _describe(self, name: str) -> DeviceReport:
        report = DeviceReport(error=self._write_errors.get(name))
        try:
            device = self._open_device(name)
            report.cap_w = device.cap_w()
            report.telemetry = device.telemetry()
        except DeviceError as error:
            report.error = str(error)
        if entry := self._journal.entries.get(name):
            read_w = max(entry.ceiling_w, entry.found_w) if report.cap_w is None else report.cap_w
            report.hold = Hold(
                owner=entry.owner,
                found_w=entry.found_w,
                floor_w=entry.floor_w,
                ceiling_w=entry.ceiling_w,
                high_w=max(read_w, entry.target_w),
            )
        return report
