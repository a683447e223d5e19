"""The off switch for one node. It needs neither Ray, nor a running keeper, nor free disk space."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil

from raypower.keeper import folder as folders
from raypower.keeper import journal
from raypower.keeper.client import KeeperAbsent, KeeperError, exchange
from raypower.keeper.launch import open_keeper
from raypower.keeper.process import Peer
from raypower.protocol.keeper import Report, Request

# With no keeper running, a call that is not waited for ends with the command. On AMD the calls take
# turns: 24 of them for 8 GPUs, at up to 0.5 s each.
_PATIENCE_S = 20.0


@dataclass
class Restoration:
    """What a restore did on one node. It succeeded if each device is done, with no `errors`."""

    devices: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # Caps that are another user's or cluster's to restore.
    unreached: list[str] = field(default_factory=list)

    def add(self, report: Report, damaged: list[Path]) -> None:
        self.devices += [
            {"id": name, "done": done, "outcome": how} for name, done, how in report.restored
        ]
        self.errors += [
            f"{path} is a damaged journal, whose caps may still be out; run `raypower doctor`"
            for path in damaged
        ]
        if report.others:
            self.unreached.append(
                f"another client of the keeper holds {', '.join(report.others)}; "
                "to restore those too, run `sudo raypower restore` on the host"
            )

    def describe(self, searched: list[Path], whole_host: bool) -> dict[str, Any]:
        """A cluster's restore is for its own caps, so others' do not make it fail."""
        return {
            "host": socket.gethostname(),
            "devices": self.devices,
            "folders": list(map(str, searched)),
            "warnings": self.warnings + ([] if whole_host else self.unreached),
            "errors": self.errors + (self.unreached if whole_host else []),
        }


def places(state_dir: Path | None = None) -> list[tuple[Path, Path]]:
    """The folder and the socket of each of this user's keepers, and of the host's service.

    `state_dir` is a service's folder, or a root that has the folders of agents' keepers.
    """
    named = folders.folders_under(state_dir.absolute()) if state_dir else []
    roots = [folders.state_root(), *folders.former_roots()]
    own = [folder for root in roots for folder in folders.folders_under(root)]
    own += [folder for folder, uid in _running_keepers() if uid == os.getuid()]
    once = {folder.resolve(): folder for folder in reversed([*own, *named])}
    found = [(folder, folder / folders.SOCKET) for folder in sorted(once.values())]
    folder = state_dir if state_dir and not named else folders.SERVICE_FOLDER
    path = folders.service_socket()
    if path or folder == state_dir or _may_have_run_in(folder):
        found.append((folder, path or folder / folders.SOCKET))
    return found


def restore_node(
    force: bool, state_dir: Path | None = None, whole_host: bool = True
) -> dict[str, Any]:
    """Returns `host`, `devices`, the `folders` searched, `warnings`, and `errors`."""
    restoration = Restoration()
    try:
        found = places(state_dir)
    except OSError as error:
        found = []
        restoration.errors.append(str(error))
    for folder, path in found:
        try:
            report = _restore(folder, path, Request(restore=True, force=force))
            restoration.add(report, journal.damaged_in(folder))
        except (KeeperError, journal.JournalError, OSError) as error:
            restoration.errors.append(str(error))
    _note_other_users(restoration)
    searched = [folders.state_root(), *folders.former_roots(), state_dir or folders.SERVICE_FOLDER]
    return restoration.describe(searched, whole_host)


def _running_keepers() -> list[tuple[Path, int]]:
    """The folder and the user of each keeper of real devices that an agent has left running.

    Ray may have had another home or state folder than this shell. One that names its own is meant.
    """
    if folders.chosen_root():
        return []
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = process.cmdline()
            if command[1:-1] == ["-m", "raypower.keeper"]:
                found.append((Path(command[-1]), process.uids().real))
    return [(folder, uid) for folder, uid in found if not folders.is_simulated(folder)]


def _note_other_users(restoration: Restoration) -> None:
    """A running keeper whose journal is closed to this user may well hold caps."""
    running = {folder: uid for folder, uid in _running_keepers() if uid != os.getuid()}
    for folder, uid in running.items():
        if _holds_devices(folder) is not False:
            restoration.unreached.append(
                f"user {uid} has a keeper in {folder}; run this as that user too"
            )
    for root in folders.other_roots():
        holds = _holds_devices(root / folders.KEEPER)
        if holds is not False:
            notes = restoration.unreached if holds else restoration.warnings
            notes.append(f"{root} is another user's; run this as that user too")


def _holds_devices(folder: Path) -> bool | None:
    """None if its journal cannot be read."""
    with suppress(OSError, msgspec.DecodeError, journal.JournalError):
        return journal.holds_devices(folder / folders.JOURNAL)
    return None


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
            keeper, _ = open_keeper(folder, patience_s=_PATIENCE_S)
            report = keeper.handle(request, Peer.myself())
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
