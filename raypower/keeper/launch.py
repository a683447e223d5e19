"""The two ways in which a keeper runs: left behind by an agent, or as the host's service."""

import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import IO

from raypower.devices.interface import Host
from raypower.devices.registry import Hardware
from raypower.devices.simulated import SimulatedHost
from raypower.keeper import folder as folders
from raypower.keeper.core import Keeper
from raypower.keeper.journal import JournalFile
from raypower.keeper.process import boot_id
from raypower.keeper.rules import Rules
from raypower.keeper.server import Server

log = logging.getLogger(__name__)

_IDLE_EXIT_S = 20.0
_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def open_keeper(folder: Path, rules: Rules | None = None) -> tuple[Keeper, Host]:
    """The caller must hold the folder's lock."""
    host: Host = SimulatedHost(folder) if folders.is_simulated(folder) else Hardware()
    return Keeper(JournalFile(folder / folders.JOURNAL, boot_id()), host, rules), host


def leave_running(folder: Path) -> None:
    """Leave a keeper running for `folder`, unless one is. Start-up errors reach the caller."""
    with suppress(BlockingIOError), folders.locked(folder) as lock:
        keeper, host = open_keeper(folder)
        listener = _listen(folder / folders.SOCKET, None)
        # Ray kills an actor's children, even in a session of their own. It misses a grandchild
        # whose parent has exited.
        if os.fork():
            return
        os.setsid()
        os.chdir("/")
        _sign(lock)
        with (folder / folders.LOG).open("a") as log_file:
            os.dup2(log_file.fileno(), 1)
            os.dup2(log_file.fileno(), 2)
        logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
        Server(keeper, host, listener).serve(_IDLE_EXIT_S)


def run_service(folder: Path, socket_path: Path, gid: int | None, rules: Rules) -> None:
    """Serve until killed. The caps of running jobs stay, for the next keeper to take over."""
    logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
    with folders.locked(folders.check_private(folder)) as lock:
        keeper, host = open_keeper(folder, rules)
        _sign(lock)
        if not socket_path.parent.is_dir():
            socket_path.parent.mkdir(parents=True)
            socket_path.parent.chmod(0o755)
        listener = _listen(socket_path, gid)
        log.info("serving %s, with %d GPUs in sight", socket_path, len(host.gpu_ids()))
        Server(keeper, host, listener, gid).serve()


def _sign(lock: IO[str]) -> None:
    lock.truncate(0)
    print(os.getpid(), file=lock, flush=True)


def _listen(path: Path, gid: int | None) -> socket.socket:
    if path.is_socket():
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600 if gid is None else 0o660)
    if gid is not None:
        os.chown(path, -1, gid)
    listener.listen(64)
    return listener
