"""A JSON file that survives a crash, a full disk, and the loss or damage of one of its copies."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

# Each copy is padded with this many spaces, so that it can change a little with no free space.
_HEADROOM_BYTES = 1 << 14


class DurableFile:
    """Two copies, overwritten in place one after the other, so that one is always whole.

    Writing a new file and renaming it would need free space, and the off switch must not.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spare = path.with_suffix(".spare")
        self.copies = (path, self.spare)
        self._written: list[tuple[int, int]] | None = None

    @property
    def is_as_written(self) -> bool:
        """Whether the last write worked, and nothing has removed or changed a copy since."""
        try:
            return self._stamps() == self._written
        except OSError:
            return False

    def read(self, decode: Callable[[bytes], T]) -> T | None:
        """None if there is no copy. With no whole one, raises `DecodeError` or `OSError`."""
        failure: Exception | None = None
        for copy in self.copies:
            try:
                return decode(copy.read_bytes())
            except FileNotFoundError:
                continue
            except OSError as error:
                failure = error
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                failure = failure or msgspec.DecodeError(str(error))
        if failure:
            raise failure
        return None

    def write(self, content: bytes) -> None:
        """Returns once both copies are on disk. If they have no room, neither changes."""
        self._written = None
        # The spare goes first: until the file itself is touched, readers see the old content.
        targets = {copy: _with_room(copy, len(content)) for copy in reversed(self.copies)}
        for copy, target in targets.items():
            _overwrite(target, content)
            if target != copy:
                target.replace(copy)
                _sync_folder(copy.parent)
        self._written = self._stamps()

    def erase(self) -> None:
        for copy in reversed(self.copies):
            copy.unlink(missing_ok=True)

    def _stamps(self) -> list[tuple[int, int]]:
        return [(stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, self.copies)]


def _with_room(copy: Path, size: int) -> Path:
    """The file to overwrite: the copy, or a draft of it if there is none yet."""
    target = copy if copy.exists() else copy.with_name(f"draft-{copy.name}")
    with target.open("ab") as file:
        if file.tell() < size:
            file.write(b" " * (size + _HEADROOM_BYTES - file.tell()))
    return target


def _overwrite(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        file.write(content.ljust(path.stat().st_size))
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
