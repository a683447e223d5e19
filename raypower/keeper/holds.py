"""The limits that a keeper holds: journal first, then the write, then the read-back."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec.structs import replace

from raypower.devices import cpu
from raypower.devices.host import Host
from raypower.devices.interface import Cap, DeviceError, Setting, Unit
from raypower.keeper.calls import Calls
from raypower.keeper.journal import Entry, Journal, Store
from raypower.keeper.sensors import Sensors

log = logging.getLogger(__name__)

# Some devices round down to whole units.
_ROUNDING = 1.0


class Reading(NamedTuple):
    value: float
    unit: Unit
    follows_write: bool = False


class _Wave(IntEnum):
    """Writes go out in this order, so that the node's total never passes through a higher value."""

    CUTS = 0
    GPU_RAISES = 1
    CPU_RAISES = 2


class Holds:
    def __init__(self, store: Store, host: Host, sensors: Sensors, calls: Calls) -> None:
        self._store = store
        self._host = host
        self._sensors = sensors
        self._calls = calls
        # Why the disk has an older journal than this keeper, if it does.
        self.unsaved: OSError | None = None
        self.journal = store.load()
        self.errors: dict[str, str] = {}
        # An earlier keeper may have died between journal and device.
        self._unwritten = set(self.journal.entries)

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self.journal.entries

    @property
    def is_saved(self) -> bool:
        return self._store.is_current

    def commit(self, entries: Mapping[str, Entry | None], **fields: Any) -> None:
        """Nothing changes unless it is on disk. None drops an entry. Raises `OSError`."""
        self._change(entries, fields, insist=False)

    def insist(self, entries: Mapping[str, Entry | None], **fields: Any) -> None:
        """For a restore, which a full disk must not hold up: its value is on disk already."""
        self._change(entries, fields, insist=True)

    def check(self, name: str, value: float | None) -> None:
        """Take a reading from the sensors. A strange one is confirmed by the next `write_all`."""
        if value is not None and not _is_ours(value, self.entries[name]):
            self._unwritten.add(name)

    def mend_journal(self) -> None:
        """Write it again if a cleaner has removed it, or if it could not be written before."""
        is_used = self.journal.entries or self.journal.sessions or self.journal.barred
        if (is_used or self.unsaved) and not self._store.is_current:
            self.insist({})

    def write_all(self) -> None:
        for wave in _Wave if self._unwritten else ():
            due = {
                name: entry
                for name in sorted(self._unwritten)
                if _wave(name, entry := self.entries[name]) == wave
                and not self._must_wait(name, entry)
            }
            writes = {
                name: functools.partial(self._write, name, entry)
                for name, entry in due.items()
                if not entry.lost
            }
            readings = self._calls.gather(writes)
            for name, entry in due.items():
                self._take_outcome(name, entry, readings.get(name))

    def read(self, names: Collection[str]) -> dict[str, Reading | DeviceError]:
        reads: dict[str, Callable[[], Reading]] = {
            name: functools.partial(self._read, name) for name in names
        }
        return self._calls.gather(reads)

    def _limit(self, name: str) -> Setting:
        return self._host.cpus.open(name) if cpu.is_cpu(name) else Cap(self._host.open(name))

    def _change(
        self, entries: Mapping[str, Entry | None], fields: dict[str, Any], insist: bool
    ) -> None:
        merged = {name: entry for name, entry in {**self.entries, **entries}.items() if entry}
        journal = replace(self.journal, entries=merged, **fields)
        try:
            self._store.save(journal)
            self.unsaved = None
        except OSError as error:
            if not insist:
                raise
            self._go_on_unsaved(error, journal)
        self.journal = journal
        for name, entry in entries.items():
            if entry is None:
                self._unwritten.discard(name)
                self.errors.pop(name, None)
            elif entry.earlier or entry.ended:
                self._unwritten.add(name)

    def _go_on_unsaved(self, error: OSError, journal: Journal) -> None:
        if not self.unsaved:
            log.error("cannot update the journal: %s", error)
        self.unsaved = error
        # From the old journal, the next keeper would move the caps again.
        if not journal.entries:
            with suppress(OSError):
                self._store.erase()
                self.unsaved = None
                # Erasing it may have made the room.
                self._store.save(journal)

    def _must_wait(self, name: str, entry: Entry) -> bool:
        """CPUs get their watts back only once no GPU of theirs may be above its cap as found."""
        return (
            entry.ended
            and cpu.is_cpu(name)
            and any(
                other.owner == entry.owner and max((other.target, *other.earlier)) > other.found
                for other_name, other in self.entries.items()
                if not (cpu.is_cpu(other_name) or other.lost)
            )
        )

    def _read(self, name: str) -> Reading:
        limit = self._limit(name)
        return Reading(limit.read(), limit.unit)

    def _write(self, name: str, entry: Entry) -> Reading:
        """Runs on the device's own thread, so it changes nothing but the device."""
        before = self._read(name)
        if not _is_ours(before.value, entry) or math.isclose(before.value, entry.target):
            return before
        self._limit(name).write(entry.target)
        return self._read(name)._replace(follows_write=True)

    def _take_outcome(self, name: str, entry: Entry, reading: Reading | DeviceError | None) -> None:
        if isinstance(reading, DeviceError):
            self._fail(name, str(reading))
            return
        if reading:
            value, unit, follows_write = reading
            self._sensors.note_cap(name, value)
            if follows_write and not _is_near(value, entry.target):
                if not _is_ours(value, entry):
                    # The device made something else of the write. That is still ours to undo.
                    self.insist({name: replace(entry, earlier=(*entry.earlier, value))})
                self._fail(
                    name, f"{name} reads {value:g} {unit} after a write of {entry.target:g} {unit}"
                )
                return
            if follows_write:
                log.info("%s is at %g %s%s", name, value, unit, ", as found" * entry.ended)
            elif not _is_ours(value, entry):
                log.warning("another writer set %s to %g %s; letting go", name, value, unit)
                entry = replace(entry, lost=True)
        self._unwritten.discard(name)
        self.errors.pop(name, None)
        if entry.ended:
            self.insist({name: None})
        elif entry.lost != self.entries[name].lost:
            self.insist({name: replace(entry, earlier=())})
        else:
            # The wider record on disk stays true, and needs no write of its own.
            entries = {**self.entries, name: replace(entry, earlier=())}
            self.journal = replace(self.journal, entries=entries)

    def _fail(self, name: str, cause: str) -> None:
        if self.errors.get(name) != cause:
            log.error("%s; will retry", cause)
        self.errors[name] = cause


def _wave(name: str, entry: Entry) -> _Wave:
    if entry.target <= min(entry.earlier, default=entry.target):
        return _Wave.CUTS
    return _Wave.CPU_RAISES if cpu.is_cpu(name) else _Wave.GPU_RAISES


def _is_near(value: float, target: float) -> bool:
    return target - _ROUNDING < value <= target + 1e-6


def _is_ours(value: float, entry: Entry) -> bool:
    return entry.lost or any(_is_near(value, ours) for ours in (entry.target, *entry.earlier))
