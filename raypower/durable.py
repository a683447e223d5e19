"""Writing a file so that neither a crash nor a power cut leaves half of it."""

import os
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Replace the file whole or not at all, and return once it is on disk."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
