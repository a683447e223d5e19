"""The journal: what a keeper must know to undo its writes, on disk before it makes them."""

import time
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct

from raypower.control.ledger import GrantId
from raypower.durable import replace_file
from raypower.keeper.process import Process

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

    def aimed_at(self, target: float) -> "Entry":
        if target == self.target:
            return self
        earlier = tuple({*self.earlier, self.target})
        return msgspec.structs.replace(self, target=target, earlier=earlier)


class Session(Struct, kw_only=True, frozen=True):
    """One client's Ray node: its last grant, and the administrator's budgets that it is under."""

    grant: GrantId | None = None
    regime: str | None = None


class Journal(Struct, kw_only=True, frozen=True):
    """`barred` has the jobs and the regimes that `restore` has turned away."""

    format: int = FORMAT
    boot: str = ""
    sessions: dict[str, Session] = {}
    entries: dict[str, Entry] = {}
    barred: tuple[str, ...] = ()


class Store(Protocol):
    warnings: list[str]

    def load(self) -> Journal: ...

    def save(self, journal: Journal) -> None:
        """Whole or not at all. Raises `OSError`."""


class JournalFile:
    def __init__(self, path: Path, boot: str) -> None:
        self._path, self._boot = path, boot
        self.warnings: list[str] = []

    def load(self) -> Journal:
        """A journal that cannot be trusted leads to no write."""
        try:
            journal = read(self._path)
        except msgspec.DecodeError as error:
            kept = self._path.replace(self._path.with_suffix(f".damaged-{time.time_ns()}"))
            self.warnings.append(
                f"the keeper's journal was damaged ({error}), and is kept as {kept}. Caps that it "
                "listed stay as they are; `raypower doctor` says how to reset them"
            )
            journal = None
        # A reboot resets every cap, and an administrator may have set others since.
        return journal if journal and journal.boot == self._boot else Journal(boot=self._boot)

    def save(self, journal: Journal) -> None:
        replace_file(self._path, msgspec.json.format(msgspec.json.encode(journal)))


def damaged_in(folder: Path) -> list[Path]:
    """The journals that were set aside. Their caps may still be out."""
    return sorted(folder.glob("*.damaged-*"))


class _Stamp(Struct):
    format: int


def read(path: Path) -> Journal | None:
    """Raises `msgspec.DecodeError` if it is damaged."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        if (found := msgspec.json.decode(content, type=_Stamp).format) > FORMAT:
            raise JournalError(
                f"{path} has format {found}, from a later release of raypower; "
                "install that release, or a newer one"
            )
        return msgspec.json.decode(content, type=Journal)
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(str(error)) from None
