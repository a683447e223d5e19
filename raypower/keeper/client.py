"""An agent's side of the keeper's socket."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from pydantic import ValidationError

from raypower.keeper.folder import SOCKET
from raypower.keeper.messages import MAX_MESSAGE_BYTES, Report, Request

_TIMEOUT_S = 10.0
_START_TIMEOUT_S = 30.0
_TRIES = 3


class KeeperError(Exception):
    """The keeper could not be started, or did not answer."""


def ask(folder: Path, request: Request) -> Report:
    """Send a request to the node's keeper, starting one if none is running."""
    tries = 0
    while True:
        tries += 1
        try:
            return _exchange(folder / SOCKET, request)
        except (OSError, ValidationError) as error:
            if tries == _TRIES or isinstance(error, TimeoutError):
                raise KeeperError(f"the keeper in {folder} does not answer: {error}") from error
        _start(folder)


def _exchange(path: Path, request: Request) -> Report:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(str(path))
        connection.sendall(request.model_dump_json().encode() + b"\n")
        return Report.model_validate_json(lines.readline(MAX_MESSAGE_BYTES))


def _start(folder: Path) -> None:
    try:
        started = subprocess.run(
            [sys.executable, "-m", "raypower.keeper", str(folder)],
            # From here, `-m` finds this very copy of raypower, however it was shipped.
            cwd=Path(__file__).parents[2],
            # NumPy's thread pool would only make the keeper's fork unsafe.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_START_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KeeperError(f"cannot start a keeper in {folder}: {error}") from error
    if started.returncode:
        cause = started.stderr.strip().rpartition("\n")[2]
        raise KeeperError(f"cannot start a keeper in {folder}: {cause}")
