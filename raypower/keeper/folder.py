"""Where keepers have their journals, locks, logs and sockets."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

JOURNAL = "journal.json"
LOCK = "keeper.lock"
LOG = "keeper.log"
SOCKET = "keeper.sock"

STATE_DIR_VARIABLE = "RAYPOWER_STATE_DIR"
SOCKET_VARIABLE = "RAYPOWER_KEEPER_SOCKET"
SERVICE_FOLDER = Path("/var/lib/raypower")
SERVICE_SOCKET = Path("/run/raypower") / SOCKET

_SIMULATED = "sim-"


def state_root() -> Path:
    default = Path(tempfile.gettempdir(), f"raypower-{os.getuid()}")
    return Path(os.environ.get(STATE_DIR_VARIABLE) or default).absolute()


def service_socket() -> Path | None:
    """The socket of the host's keeper service, if the host has one, running or not."""
    if named := os.environ.get(SOCKET_VARIABLE):
        return Path(named)
    return SERVICE_SOCKET if SERVICE_SOCKET.parent.is_dir() else None


def host_folder() -> Path:
    """Real devices belong to the host, so all its Ray nodes, present and past, share a keeper."""
    return private("keeper")


def simulated_folder(node_id: str) -> Path:
    return private(_SIMULATED + node_id[:8])


def is_simulated(folder: Path) -> bool:
    return folder.name.startswith(_SIMULATED)


def folders_under(root: Path) -> list[Path]:
    """Those of this user's keepers that have a journal, be it a damaged one."""
    folders = sorted({path.parent for path in root.glob("*/journal.*")})
    return [check_private(check_private(root) / folder.name) for folder in folders]


def other_roots() -> list[Path]:
    """The default state folders of other users, whose journals this one has no reason to trust."""
    roots = Path(tempfile.gettempdir()).glob("raypower-[0-9]*")
    return sorted(root for root in roots if root.lstat().st_uid != os.getuid())


def private(name: str) -> Path:
    """A folder under the state root, created if it is missing, and closed to other users."""
    check_private(state_root())
    return check_private(state_root() / name)


def check_private(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid() or path.stat().st_mode & 0o022:
        raise PermissionError(
            f"{path} belongs to, or can be written by, another user; "
            f"set {STATE_DIR_VARIABLE} to a private folder"
        )
    return path


@contextmanager
def locked(folder: Path) -> Iterator[IO[str]]:
    """Be the folder's one keeper. Raises `BlockingIOError` if another is."""
    with (folder / LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock
