"""Read-only checks of one node, each with its remedy."""

import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from raypower.devices.interface import DeviceError, NoCpuControl
from raypower.devices.registry import Hardware
from raypower.keeper import folder as folders
from raypower.keeper import journal
from raypower.keeper.client import KeeperError, exchange
from raypower.keeper.process import boot_id
from raypower.keeper.restore import places
from raypower.keeper.rules import LEAST_RANGE_W
from raypower.protocol.keeper import Request

BUDGET_CHECK = "budget"

_CAP_SYS_ADMIN = 21
_PYTHON = shlex.quote(sys.executable)
_SUDO = f"sudo {_PYTHON} -m raypower.cli"


class Check(NamedTuple):
    """`warn` limits what raypower can do here. `fail` is broken, or has left a cap behind."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None


def examine_node() -> dict[str, Any]:
    hardware = Hardware()
    checks = [*_drivers(hardware), _privilege()]
    for name in hardware.gpu_ids():
        checks.append(_gpu(hardware, name))
    checks += [_cpus(hardware), *_journals()]
    hardware.rest()
    return {"host": socket.gethostname(), "checks": [check._asdict() for check in checks]}


def _drivers(hardware: Hardware) -> Iterator[Check]:
    has_amd = find_spec("amdsmi") is not None
    try:
        yield Check("nvidia", "ok", hardware.nvml.versions())
    except DeviceError as error:
        if not has_amd:
            remedy = "if this node has NVIDIA GPUs: sudo modprobe nvidia, and in a container, "
            remedy += "set NVIDIA_DRIVER_CAPABILITIES=compute,utility"
            yield Check("nvidia", "warn", str(error), remedy)
    install = f"{_PYTHON} -m pip install /opt/rocm/share/amd_smi"
    if has_amd:
        try:
            yield Check("amd", "ok", hardware.amdsmi.versions())
        except DeviceError as error:
            yield Check(
                "amd",
                "fail",
                f"{error}. An amdsmi that cannot be imported keeps Ray from importing too",
                f"{_PYTHON} -m pip uninstall amdsmi; then, with ROCm only: {install}",
            )
    elif Path("/dev/kfd").exists():
        yield Check("amd", "warn", "the AMD driver is loaded, and amdsmi is not installed", install)


def _privilege() -> Check:
    start = f"{_SUDO} keeper --group {os.getgid()}"
    path = folders.service_socket()
    if path:
        try:
            exchange(path, Request())
        except KeeperError as error:
            if path.exists() and not os.access(path, os.W_OK):
                start = f"sudo usermod --append --groups {path.stat().st_gid} $USER; log in again"
            return Check("privilege", "fail", str(error), start)
        return Check("privilege", "ok", f"the keeper service at {path} writes the caps")
    with suppress(OSError):
        effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
        if int(effective, 16) >> _CAP_SYS_ADMIN & 1:
            return Check("privilege", "ok", "this user has CAP_SYS_ADMIN")
    return Check("privilege", "warn", "this user cannot set caps, so jobs can only observe", start)


def _gpu(hardware: Hardware, name: str) -> Check:
    try:
        device = hardware.open(name)
        sharing = device.shared()
        if sharing:
            remedy = f"sudo {sharing.undo}" if sharing.undo else "none: it can only be observed"
            return Check(name, "warn", f"it can only be observed, as {sharing.cause}", remedy)
        (lowest_w, highest_w), cap_w = device.range_w(), device.cap_w()
        enforced_w = device.enforced_w()
    except DeviceError as error:
        return Check(name, "fail", str(error), "check the driver's log: sudo dmesg")
    detail = f"capped at {cap_w:g} W, in a range of {lowest_w:g} to {highest_w:g} W"
    if highest_w - lowest_w < LEAST_RANGE_W:
        return Check(
            name, "warn", f"{detail}, which is too narrow", "none: it can only be observed"
        )
    if enforced_w:
        detail += f"; only {enforced_w:g} W is in force"
        return Check(name, "warn", detail, "raise the limit in the BMC, or budget within it")
    if cap_w >= highest_w:
        remedy = (
            "for gpu-realloc or cpu-slosh to gain speed, set budget_w under the sum of the caps"
        )
        return Check(name, "ok", f"{detail}, with no headroom", remedy)
    return Check(name, "ok", f"{detail}, with {highest_w - cap_w:g} W of headroom for max_cap_w")


def _cpus(hardware: Hardware) -> Check:
    try:
        limits = hardware.cpus.controls()
        values = [f"{limit.id} at {limit.read():g} {limit.unit}" for limit in limits]
    except NoCpuControl as error:
        return Check("cpu", "warn", f"cpu-slosh cannot work: {error.cause}", error.remedy)
    except DeviceError as error:
        return Check("cpu", "warn", f"cpu-slosh cannot work: {error}")
    detail = ", ".join(values[:4]) + f" and {len(values) - 4} more" * (len(values) > 4)
    if folders.service_socket() or all(os.access(limit.path, os.W_OK) for limit in limits):
        return Check("cpu", "ok", detail)
    remedy = f"{_SUDO} keeper --group {os.getgid()} --cpus"
    return Check("cpu", "warn", f"cpu-slosh cannot write the CPUs' limits ({detail})", remedy)


def _journals() -> Iterator[Check]:
    try:
        found = [
            check
            for folder, path in places()
            for check in (*_journal(folder, path), *_budget(path))
        ]
    except OSError as error:
        found = [Check("journal", "fail", str(error))]
    yield from found or [Check("journal", "ok", "no cap is left behind")]


def _budget(path: Path) -> Iterator[Check]:
    with suppress(KeeperError):
        devices = exchange(path, Request(inventory=True)).devices
        names = [name for name, d in devices.items() if d.hold and d.hold.orphan]
        if names:
            yield Check(BUDGET_CHECK, "ok", f"an administrator's budget holds {', '.join(names)}")


def _journal(folder: Path, path: Path) -> Iterator[Check]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    reset = "sudo nvidia-smi -i GPU -pl WATTS, or sudo amd-smi set -g GPU -o WATTS"
    for damaged in journal.damaged_in(folder):
        remedy = f"set any cap that is too low ({reset}), then delete the file"
        yield Check("journal", "fail", f"{damaged} is a damaged journal", remedy)
    try:
        held = journal.read(folder / folders.JOURNAL)
    except (msgspec.DecodeError, journal.JournalError) as error:
        yield Check("journal", "fail", f"{folder / folders.JOURNAL}: {error}", reset)
        return
    if not held or not held.entries or held.boot != boot_id():
        return
    names = ", ".join(held.entries)
    try:
        exchange(path, Request())
    except KeeperError:
        remedy = f"{_SUDO} restore" if folder == folders.SERVICE_FOLDER else "raypower restore"
        if any(session.budget_id for session in held.sessions.values()):
            remedy = f"raypower up, which keeps the budgets; or to leave them, {remedy} --force"
        yield Check("journal", "fail", f"no keeper runs in {folder}, which holds {names}", remedy)
    else:
        yield Check("journal", "ok", f"the keeper in {folder} holds {names}")
