"""The journal: what a keeper must know to undo its writes, on disk before it makes them."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from raypower.control.ledger import GrantId
from raypower.keeper.process import Process


class JournalError(Exception):
    """The journal exists and cannot be understood."""


class Entry(BaseModel):
    """One claimed device. Once `ended`, it stays only until it is back at `found_w`."""

    owner: str
    worker: Process
    found_w: float
    floor_w: float
    ceiling_w: float
    target_w: float
    ended: bool = False


class Journal(BaseModel):
    version: Literal[1] = 1
    grant: GrantId | None = None
    entries: dict[str, Entry] = {}

    @classmethod
    def load(cls, path: Path) -> "Journal":
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            raise JournalError(
                f"{path} is damaged or from a later release ({error.errors()[0]['msg']}); "
                "check the caps that it lists, then move it away"
            ) from None

    def save(self, path: Path) -> None:
        """Replace the file whole or not at all, and return once it would survive a power cut."""
        draft = path.with_suffix(".draft")
        with draft.open("w") as file:
            file.write(self.model_dump_json(indent=2))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
