"""The limits that a keeper holds: journal first, then the write, then the read-back."""

import logging
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from raypower.devices import cpu
from raypower.devices.interface import Cap, DeviceError, Host, Limit
from raypower.keeper.journal import Entry, Store
from raypower.keeper.sensors import Sensors

log = logging.getLogger(__name__)

# Some devices round down to whole units.
_ROUNDING = 1.0


class Holds:
    def __init__(self, store: Store, host: Host, sensors: Sensors) -> None:
        self._store, self._host, self._sensors = store, host, sensors
        self.journal = store.load()
        self.errors: dict[str, str] = {}
        # An earlier keeper may have died between journal and device.
        self._unwritten = set(self.journal.entries)

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self.journal.entries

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

    def write_all(self) -> None:
        """Cuts go first, so that the node's total never passes through a higher value."""
        for name in sorted(self._unwritten, key=self._order):
            entry = self.entries[name]
            if not self._must_wait(name, entry):
                try:
                    self._write(name, entry)
                except DeviceError as error:
                    if self.errors.get(name) != str(error):
                        log.error("%s; will retry", error)
                    self.errors[name] = str(error)

    def limit(self, name: str) -> Limit:
        return self._host.cpus.open(name) if cpu.is_cpu(name) else Cap(self._host.open(name))

    def _change(
        self, entries: Mapping[str, Entry | None], fields: dict[str, Any], insist: bool
    ) -> None:
        merged = {name: entry for name, entry in {**self.entries, **entries}.items() if entry}
        journal = replace(self.journal, entries=merged, **fields)
        try:
            self._store.save(journal)
        except OSError as error:
            if not insist:
                raise
            log.error("cannot update the journal: %s", error)
        self.journal = journal
        for name, entry in entries.items():
            if entry is None:
                self._unwritten.discard(name)
                self.errors.pop(name, None)
            elif entry.earlier or entry.ended:
                self._unwritten.add(name)

    def _order(self, name: str) -> tuple[bool, bool, str]:
        entry = self.entries[name]
        raises = entry.target > min(entry.earlier, default=entry.target)
        return raises, raises and cpu.is_cpu(name), name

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

    def _write(self, name: str, entry: Entry) -> None:
        if not entry.lost:
            limit = self.limit(name)
            value = limit.read()
            if not _is_ours(value, entry):
                log.warning("another writer set %s to %g %s; letting go", name, value, limit.unit)
                entry = replace(entry, lost=True)
            elif not _is_near(value, entry.target):
                limit.write(entry.target)
                value = self._read_back(name, entry, limit)
            self._sensors.note_cap(name, value)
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

    def _read_back(self, name: str, entry: Entry, limit: Limit) -> float:
        value = limit.read()
        if _is_near(value, entry.target):
            log.info("%s is at %g %s%s", name, value, limit.unit, ", as found" * entry.ended)
            return value
        if not _is_ours(value, entry):
            # The device made something else of the write. That is still ours to undo.
            self.insist({name: replace(entry, earlier=(*entry.earlier, value))})
        raise DeviceError(
            f"{name} reads {value:g} {limit.unit} after a write of {entry.target:g} {limit.unit}"
        )


def _is_near(value: float, target: float) -> bool:
    return target - _ROUNDING < value <= target + 1e-6


def _is_ours(value: float, entry: Entry) -> bool:
    return entry.lost or any(_is_near(value, ours) for ours in (entry.target, *entry.earlier))
