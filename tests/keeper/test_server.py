"""The keeper as a process of its own."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from raypower.control.ledger import Grant, GrantId, Seat
from raypower.devices.simulated import occupy
from raypower.keeper.client import KeeperError, ask
from raypower.keeper.folder import JOURNAL, LOCK, SOCKET, node_folder
from raypower.keeper.messages import Claim, Request
from raypower.keeper.process import Process
from tests.builders import eventually


def kill_keeper(folder):
    with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
        keeper = Process.of(int((folder / LOCK).read_text()))
        psutil.Process(keeper.pid).kill()
        eventually(lambda: not keeper.is_alive())


@pytest.fixture
def folder():
    # pytest's own folders are too deep for a socket's path.
    folder = Path(tempfile.mkdtemp(prefix="rp-", dir="/tmp"))
    yield folder
    kill_keeper(folder)
    shutil.rmtree(folder)


@pytest.fixture
def capped(folder):
    """A GPU capped at 500 W, and the worker that it is held for."""
    with subprocess.Popen(["sleep", "300"]) as worker, occupy(folder, "node", 0) as gpu:
        try:
            seat = Seat("job", gpu.id)
            claim = Claim(seat=seat, worker=Process.of(worker.pid))
            ask(folder, Request(claim=[claim], grant=Grant(GrantId(1, 1), ((seat, 500),))))
            assert gpu.cap_w() == 500
            yield gpu, worker
        finally:
            worker.kill()


def test_it_restores_by_itself_when_the_worker_is_killed(capped):
    gpu, worker = capped
    worker.kill()
    assert eventually(lambda: gpu.cap_w() == 700)


def test_a_killed_keeper_is_started_again_and_restores_then(folder, capped):
    gpu, worker = capped
    kill_keeper(folder)
    assert ask(folder, Request()).devices[gpu.id].cap_w == 500
    kill_keeper(folder)
    worker.kill()
    worker.wait()
    ask(folder, Request())
    assert gpu.cap_w() == 700


def test_a_garbled_request_does_not_stop_it(folder, capped):
    pid = (folder / LOCK).read_text()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / SOCKET))
        connection.sendall(b"\xff{]\n")
    assert ask(folder, Request()).acknowledged == (1, 1)
    assert (folder / LOCK).read_text() == pid


def test_why_it_cannot_start_reaches_the_caller(folder):
    (folder / JOURNAL).write_text("[")
    with pytest.raises(KeeperError, match="is damaged"):
        ask(folder, Request())


def test_a_state_folder_that_others_can_write_is_refused(folder):
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="RAYPOWER_STATE_DIR"):
        node_folder("node", folder)


def test_a_reused_pid_is_not_taken_for_the_worker():
    me = Process.of(psutil.Process().pid)
    assert me.is_alive()
    assert not Process(me.pid, me.started_after_boot_s - 60).is_alive()
