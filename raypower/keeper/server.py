"""The keeper's process: one per node, serving a Unix socket and watching the workers."""

import fcntl
import functools
import logging
import os
import select
import socket
import time
from pathlib import Path

from pydantic import ValidationError

from raypower.devices.registry import open_device
from raypower.keeper.core import Keeper
from raypower.keeper.folder import JOURNAL, LOCK, LOG, SOCKET
from raypower.keeper.messages import MAX_MESSAGE_BYTES, Request

log = logging.getLogger(__name__)

_WATCH_PERIOD_S = 0.2
_CLIENT_TIMEOUT_S = 2.0
_IDLE_EXIT_S = 20.0


def start(folder: Path) -> None:
    """Leave a keeper running for `folder`, unless one is. Start-up errors reach the caller."""
    with (folder / LOCK).open("a") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        keeper = Keeper(folder / JOURNAL, functools.partial(open_device, folder))
        (folder / SOCKET).unlink(missing_ok=True)
        listener.bind(str(folder / SOCKET))
        listener.listen()
        # Ray kills an actor's children, even in a session of their own. It misses a grandchild
        # whose parent has exited.
        if os.fork():
            return
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        _detach(folder / LOG)
        _serve(keeper, listener)


def _detach(log_path: Path) -> None:
    os.setsid()
    os.chdir("/")
    with log_path.open("a") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def _serve(keeper: Keeper, listener: socket.socket) -> None:
    asked_s = time.monotonic()
    while keeper.holds_devices or time.monotonic() - asked_s < _IDLE_EXIT_S:
        keeper.watch()
        if select.select([listener], [], [], _WATCH_PERIOD_S)[0]:
            asked_s = time.monotonic()
            try:
                _answer(keeper, listener)
            except (OSError, ValidationError) as error:
                log.warning("dropped a request: %s", error)


def _answer(keeper: Keeper, listener: socket.socket) -> None:
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as lines:
        connection.settimeout(_CLIENT_TIMEOUT_S)
        request = Request.model_validate_json(lines.readline(MAX_MESSAGE_BYTES))
        connection.sendall(keeper.handle(request).model_dump_json().encode() + b"\n")
