"""What a coordinator keeps outside itself: the epoch, budgets, members, and changes to jobs."""

from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from raypower.config import ConfigError
from raypower.durable import replace_file
from raypower.keeper.folder import check_private

FORMAT = 1
_FILE = "coordinator.json"


class Changes(Struct, kw_only=True, frozen=True):
    """What was done to a running job."""

    settings: dict[str, Any] = {}
    paused: bool = False
    turn: int = 0


class Enrolment(Struct, kw_only=True, frozen=True):
    """A node under the administrator's budgets, with the highest cap of each of its GPUs."""

    host: str
    group: str | None
    most_w: dict[str, float]


class Saved(Struct, kw_only=True, frozen=True):
    """`learned` has the caps that recent jobs ended with, by name and mode, and then by GPU."""

    format: int = FORMAT
    epoch: int = 0
    regime: str | None = None
    cluster: dict[str, Any] = {}
    members: dict[str, Enrolment] = {}
    # Former members whose keepers may still hold lowered caps, oldest first.
    departed: list[Enrolment] = []
    jobs: dict[str, Changes] = {}
    learned: dict[str, dict[str, float]] = {}
    # The rest is in this folder, which the administrator chose.
    moved_to: str | None = None


class Store(Protocol):
    def load(self) -> Saved: ...

    def save(self, saved: Saved) -> None:
        """Returns once it is durable. Raises `OSError`."""


class SavedFile:
    """In `home`, or in the administrator's `state_dir`, to which `home` then points."""

    def __init__(self, home: Path) -> None:
        self._home, self._pointed = home, ""

    def load(self) -> Saved:
        saved = read(self._home)
        return read(Path(saved.moved_to)) if saved.moved_to else saved

    def save(self, saved: Saved) -> None:
        chosen = saved.cluster.get("state_dir") or ""
        folder = Path(chosen) if chosen else self._home
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(folder / _FILE, msgspec.json.encode(saved))
        if folder != self._home and chosen != self._pointed:
            replace_file(
                check_private(self._home) / _FILE, msgspec.json.encode(Saved(moved_to=chosen))
            )
        self._pointed = chosen


def read(folder: Path) -> Saved:
    """Raises `ConfigError` for a file that is there and cannot be used. It is left as it is."""
    path = folder / _FILE
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if fields.get("format", 0) > FORMAT:
            raise ConfigError(f"{path} is from a later release of raypower; install that one")
        return msgspec.convert(fields, Saved)
    except FileNotFoundError:
        return Saved()
    except (OSError, TypeError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"cannot read the saved budgets in {path} ({error}); "
            "move the file away, and run `raypower up --replace` with the cluster's config"
        ) from None
