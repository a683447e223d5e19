"""The default state folder, and what a cleaner or a full disk can do to it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raypower.keeper import client
from raypower.keeper import folder as folders
from raypower.protocol.grants import Grant, GrantId, Seat
from raypower.protocol.ids import CLUSTER
from raypower.protocol.keeper import Claim, Request
from tests.builders import eventually
from tests.service import kill_keeper

A = "GPU-0"


@pytest.fixture
def host(nvidia, short_path, monkeypatch):
    """A user with a home and a temporary folder, and no state folder of its own choice."""
    gpus, service = nvidia
    for name in ("RAYPOWER_KEEPER_SOCKET", "RAYPOWER_STATE_DIR"):
        del service.env[name]
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "TMPDIR"):
        (short_path / name).mkdir()
        service.env[name] = str(short_path / name)
    for name, value in service.env.items():
        monkeypatch.setenv(name, value)
    yield gpus, service
    for lock in short_path.rglob(folders.LOCK):
        kill_keeper(lock.parent)


def hold_at_400_w(ask):
    seat = Seat(CLUSTER, A)
    ask(Request(grant=Grant(GrantId(1, 1), (), "r"), claim=[Claim(seat=seat)]))
    ask(Request(grant=Grant(GrantId(1, 2), ((seat, 400),), "r")))


def test_the_journal_is_in_the_home_and_outlasts_the_temporary_folder(host, short_path):
    gpus, service = host
    hold_at_400_w(client.HostKeeper().ask)
    folder = folders.host_folder()
    assert folder.is_relative_to(short_path / "HOME")
    assert (folders.temporary_roots()[0] / "keeper").resolve() == folder
    kill_keeper(folder)
    shutil.rmtree(short_path / "TMPDIR")
    assert gpus.caps()[0] == 400_000
    assert (service.cli("restore", "--force").returncode, gpus.caps()[0]) == (0, 650_000)


def test_a_user_with_no_home_has_the_temporary_folder_even_if_nothing_can_be_written(monkeypatch):
    monkeypatch.delenv("RAYPOWER_STATE_DIR", raising=False)
    monkeypatch.setenv("TMPDIR", "/proc")
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert folders.state_root() == Path("/proc/raypower-54321")


def test_what_the_first_release_left_in_the_temporary_folder_is_used_and_restored(host):
    gpus, service = host
    old = folders.private(folders.temporary_roots()[0], "keeper")
    hold_at_400_w(lambda request: client.ask(old, request))
    kill_keeper(old)
    (old / "journal.spare").unlink()
    advice = service.cli("doctor").stdout
    assert f"no keeper runs in {old}" in advice
    assert "raypower up, which keeps the budgets" in advice
    assert client.HostKeeper().ask(Request()).devices[A].hold.found_w == 650
    kill_keeper(old)
    assert (service.cli("restore", "--force").returncode, gpus.caps()[0]) == (0, 650_000)
    assert folders.host_folder().is_relative_to(Path.home())
    assert old.resolve() == folders.host_folder()


def test_an_idle_keeper_of_the_first_release_is_used_so_that_there_is_no_second(host):
    old = folders.private(folders.temporary_roots()[0], "keeper")
    with folders.locked(old):
        assert folders.host_folder() == old
    assert folders.host_folder() == old.resolve() != old


def test_a_running_keeper_puts_back_what_was_deleted_and_is_found_from_another_home(host):
    gpus, service = host
    hold_at_400_w(client.HostKeeper().ask)
    folder = folders.host_folder()
    folders.state_root().rename(Path.home() / "rubbish")
    assert eventually(lambda: all((folder / n).exists() for n in ("journal.json", "keeper.sock")))
    service.env |= {"HOME": service.env["STAND_IN"], "TMPDIR": service.env["STAND_IN"]}
    assert (service.cli("restore", "--force").returncode, gpus.caps()[0]) == (0, 650_000)


def test_a_restore_on_a_full_disk_works_and_the_next_keeper_does_not_undo_it(host):
    gpus, _ = host
    program = """
import subprocess, sys
from pathlib import Path
from raypower.keeper import client, folder
from raypower.protocol.keeper import Request
from tests.keeper.test_folder import hold_at_400_w
from tests.service import CLI, kill_keeper
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,mode=700", "tmpfs", Path.home()], check=True)
try:
    hold_at_400_w(client.HostKeeper().ask)
    kill_keeper(folder.host_folder())
    with open("/dev/zero", "rb") as zeros, (Path.home() / "filler").open("wb") as filler:
        assert subprocess.run(["cat"], stdin=zeros, stdout=filler).returncode
    subprocess.run([*CLI, "restore", "--force"], check=True)
    report = client.HostKeeper().ask(Request())
    assert (report.budget_id, report.devices) == (None, {})
finally:
    kill_keeper(folder.host_folder())
"""
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    command = ["unshare", "--mount", sys.executable, "-c", program]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (f"{A}: as found" in done.stdout, gpus.caps()[0]) == (True, 650_000)
