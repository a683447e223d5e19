"""Where a node's keeper has its journal, lock, log and socket."""

import os
import tempfile
from pathlib import Path

JOURNAL = "journal.json"
LOCK = "keeper.lock"
LOG = "keeper.log"
SOCKET = "keeper.sock"

STATE_DIR_VARIABLE = "RAYPOWER_STATE_DIR"


def node_folder(node_id: str, root: Path | None = None) -> Path:
    """The folder of one Ray node, created if it is missing, and closed to other users."""
    default = Path(tempfile.gettempdir(), f"raypower-{os.getuid()}")
    root = root or Path(os.environ.get(STATE_DIR_VARIABLE) or default).absolute()
    folder = root / node_id[:12]
    for path in (root, folder):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
        if status.st_uid != os.getuid() or path.stat().st_mode & 0o022:
            raise PermissionError(
                f"{path} belongs to, or can be written by, another user; "
                f"set {STATE_DIR_VARIABLE} to a private folder"
            )
    return folder
