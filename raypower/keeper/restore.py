"""The off switch for one node. It needs neither Ray nor a running keeper."""

import os
import socket
from pathlib import Path
from typing import Any

from raypower.keeper import folder as folders
from raypower.keeper.client import KeeperAbsent, KeeperError, exchange
from raypower.keeper.journal import JournalError
from raypower.keeper.launch import open_keeper
from raypower.keeper.messages import Report, Request
from raypower.keeper.process import Peer


def places(service_folder: Path | None = None) -> list[tuple[Path, Path]]:
    """The folder and the socket of each keeper that may hold this node's devices."""
    found = [(folder, folder / folders.SOCKET) for folder in folders.own_folders()]
    folder, path = service_folder or folders.SERVICE_FOLDER, folders.service_socket()
    if path or folder.exists() or service_folder:
        found.append((folder, path or folder / folders.SOCKET))
    return found


def restore_node(force: bool, service_folder: Path | None = None) -> dict[str, Any]:
    """Returns `host`, `devices`, `warnings`, and the `errors` that kept work from being done."""
    devices, errors = [], []
    warnings = [
        f"{root} is another user's; run this as that user too" for root in folders.other_roots()
    ]
    try:
        found = places(service_folder)
    except OSError as error:
        found, errors = [], [str(error)]
    for folder, path in found:
        try:
            report = _restore(folder, path, Request(restore=True, force=force))
        except (KeeperError, JournalError, OSError) as error:
            errors.append(str(error))
            continue
        # Such as of a damaged journal, whose caps may still be out.
        errors += report.warnings
        devices += [
            {"id": name, "done": done, "outcome": how} for name, done, how in report.restored
        ]
    return {
        "host": socket.gethostname(),
        "devices": devices,
        "warnings": warnings,
        "errors": errors,
    }


def _restore(folder: Path, path: Path, request: Request) -> Report:
    try:
        return exchange(path, request)
    except KeeperAbsent as absence:
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise KeeperError(
                f"{absence}, and its folder {folder} is missing or closed to this user; on the "
                "host, run `sudo raypower restore`, with --state-dir if the keeper had one"
            ) from None
    try:
        with folders.locked(folders.check_private(folder)):
            report = open_keeper(folder)[0].handle(request, Peer.myself())
    except BlockingIOError:
        raise KeeperError(
            f"a keeper runs in {folder}, and not at {path}; "
            f"set {folders.SOCKET_VARIABLE} to its socket"
        ) from None
    if report.error:
        raise KeeperError(report.error)
    return report
