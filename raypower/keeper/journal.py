"""The journal: what a keeper must know to undo its writes, on disk before it makes them."""

import time
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct, field

from raypower.durable import DurableFile
from raypower.keeper.process import boot_id
from raypower.protocol.grants import GrantId
from raypower.protocol.process import Process

FORMAT = 1


class JournalError(Exception):
    """The journal exists, and is not this release's to read."""


class Entry(Struct, kw_only=True, frozen=True):
    """One claimed limit, in its own unit: watts, or MHz for cpufreq.

    `earlier` has the targets before this one that the device may still hold. Once `ended`, the
    entry stays only until the device is back at `found`.
    """

    session: str
    owner: str
    worker: Process | None = None
    found: float
    floor: float
    ceiling: float
    # What its floor and ceiling are with no job on it.
    own_floor: float = 0.0
    own_ceiling: float = 0.0
    target: float
    earlier: tuple[float, ...] = ()
    ended: bool = False
    lost: bool = False

    def is_for(self, session: str, owner: str) -> bool:
        return (self.session, self.owner) == (session, owner)

    def aimed_at(self, target: float) -> "Entry":
        if target == self.target:
            return self
        earlier = tuple({*self.earlier, self.target})
        return msgspec.structs.replace(self, target=target, earlier=earlier)


class Session(Struct, kw_only=True, frozen=True):
    """One client's Ray node: its last grant, and the administrator's budgets that it is under."""

    grant: GrantId | None = None
    budget_id: str | None = field(name="regime", default=None)


class Journal(Struct, kw_only=True, frozen=True):
    """`barred` has the jobs and the budget ids that `restore` has turned away."""

    format: int = FORMAT
    boot: str = ""
    sessions: dict[str, Session] = {}
    entries: dict[str, Entry] = {}
    barred: tuple[str, ...] = ()

    def session(self, key: str) -> Session:
        return self.sessions.get(key) or Session()


class Store(Protocol):
    warnings: list[str]

    @property
    def is_current(self) -> bool:
        """Whether it still has what it was last asked to save."""

    def load(self) -> Journal: ...

    def erase(self) -> None:
        """Needs no free space. Raises `OSError`."""

    def save(self, journal: Journal) -> None:
        """Whole or not at all. Raises `OSError`."""


class JournalFile:
    def __init__(self, path: Path, boot: str) -> None:
        self._file = DurableFile(path)
        self._boot = boot
        self.warnings: list[str] = []

    @property
    def is_current(self) -> bool:
        return self._file.is_as_written

    def load(self) -> Journal:
        """A journal that cannot be trusted leads to no write."""
        try:
            journal = read(self._file.path)
        except msgspec.DecodeError as error:
            self.warnings.append(
                f"the keeper's journal was damaged ({error}), and is kept as {self._set_aside()}. "
                "Caps that it listed stay as they are; `raypower doctor` says how to reset them"
            )
            journal = None
        # A reboot resets every cap, and an administrator may have set others since.
        return journal if journal and journal.boot == self._boot else Journal(boot=self._boot)

    def save(self, journal: Journal) -> None:
        self._file.write(msgspec.json.format(msgspec.json.encode(journal)))

    def erase(self) -> None:
        self._file.erase()

    def _set_aside(self) -> Path:
        copies = [copy for copy in self._file.copies if copy.exists()]
        kept = [copy.replace(copy.with_suffix(f".damaged-{time.time_ns()}")) for copy in copies]
        return kept[0]


def damaged_in(folder: Path) -> list[Path]:
    """The journals that were set aside. Their caps may still be out."""
    return sorted(folder.glob("*.damaged-*"))


class _Stamp(Struct):
    format: int


def read(path: Path) -> Journal | None:
    """Raises `msgspec.DecodeError` if it is damaged, and its spare copy too."""

    def decode(content: bytes) -> Journal:
        found = msgspec.json.decode(content, type=_Stamp).format
        if found > FORMAT:
            raise JournalError(
                f"{path} has format {found}, from a later release of raypower; "
                "install that release, or a newer one"
            )
        return msgspec.json.decode(content, type=Journal)

    return DurableFile(path).read(decode)


def holds_devices(path: Path) -> bool:
    """Whether it has entries that were made since the host booted. Raises as `read` does."""
    journal = read(path)
    return bool(journal and journal.entries and journal.boot == boot_id())
