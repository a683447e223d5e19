"""The off switch for one node. It needs neither Ray nor a running keeper."""

import os
import socket
from pathlib import Path
from typing import Any

from raypower.keeper import folder as folders
from raypower.keeper.client import KeeperAbsent, KeeperError, exchange
from raypower.keeper.journal import JournalError, damaged_in
from raypower.keeper.launch import open_keeper
from raypower.keeper.messages import Report, Request
from raypower.keeper.process import Peer


def places(state_dir: Path | None = None) -> list[tuple[Path, Path]]:
    """The folder and the socket of each keeper that may hold this node's devices.

    `state_dir` is a service's folder, or a root that has the folders of agents' keepers.
    """
    named = folders.folders_under(state_dir.absolute()) if state_dir else []
    own = dict.fromkeys((*folders.folders_under(folders.state_root()), *named))
    found = [(folder, folder / folders.SOCKET) for folder in own]
    folder = state_dir if state_dir and not named else folders.SERVICE_FOLDER
    if (path := folders.service_socket()) or folder == state_dir or _may_have_run_in(folder):
        found.append((folder, path or folder / folders.SOCKET))
    return found


def restore_node(force: bool, state_dir: Path | None = None) -> dict[str, Any]:
    """Returns `host`, `devices`, the `folders` searched, `warnings`, and `errors`."""
    devices, errors = [], []
    warnings = [
        f"{root} is another user's; run this as that user too" for root in folders.other_roots()
    ]
    try:
        found = places(state_dir)
    except OSError as error:
        found, errors = [], [str(error)]
    for folder, path in found:
        try:
            report = _restore(folder, path, Request(restore=True, force=force))
        except (KeeperError, JournalError, OSError) as error:
            errors.append(str(error))
            continue
        errors += [
            f"{path} is a damaged journal, whose caps may still be out; run `raypower doctor`"
            for path in damaged_in(folder)
        ]
        devices += [
            {"id": name, "done": done, "outcome": how} for name, done, how in report.restored
        ]
    return {
        "host": socket.gethostname(),
        "devices": devices,
        "folders": [str(folders.state_root()), str(state_dir or folders.SERVICE_FOLDER)],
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
        if not _may_have_run_in(folder):
            raise KeeperError(f"{absence}, and none has run in {folder}") from None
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


def _may_have_run_in(folder: Path) -> bool:
    try:
        return any(folder.glob("journal.*")) or (folder / folders.LOCK).exists()
    except PermissionError:
        return True
