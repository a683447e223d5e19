"""The keeper that an agent leaves running."""

import shutil

import pytest

from raypower.devices.simulated import occupy
from raypower.keeper import client
from raypower.keeper.folder import JOURNAL, check_private
from raypower.keeper.process import current_process, find_process, is_alive
from raypower.protocol.grants import Grant, GrantId, Seat
from raypower.protocol.keeper import Claim, Request
from raypower.protocol.process import Process
from tests.builders import eventually
from tests.service import kill_keeper, running


@pytest.fixture
def folder(short_path):
    yield check_private(short_path / "sim-node")
    kill_keeper(short_path / "sim-node")


@pytest.fixture
def capped(folder):
    """A GPU capped at 500 W, and the worker that it is held for."""
    with running("sleep", 300) as worker, occupy(folder, "node", 0) as gpu:
        seat = Seat("job", gpu.id)
        client.ask(folder, Request(claim=[Claim(seat=seat, worker=find_process(worker.pid))]))
        client.ask(folder, Request(grant=Grant(GrantId(1, 1), ((seat, 500),))))
        assert gpu.cap_w() == 500
        yield gpu, worker


def test_it_restores_by_itself_when_the_worker_is_killed(capped):
    gpu, worker = capped
    worker.kill()
    assert eventually(lambda: gpu.cap_w() == 700)


def test_a_killed_keeper_starts_again_though_its_code_was_evicted(folder, capped, monkeypatch):
    gpu, worker = capped
    monkeypatch.setattr(client, "_PACKAGE", folder / "evicted")
    kill_keeper(folder)
    assert client.ask(folder, Request()).devices[gpu.id].cap_w == 500
    kill_keeper(folder)
    worker.kill()
    worker.wait()
    client.ask(folder, Request())
    assert gpu.cap_w() == 700


def test_it_runs_the_copy_in_its_own_folder(folder, tmp_path, monkeypatch):
    shipped = shutil.copytree(client._PACKAGE, tmp_path / "raypower")
    (shipped / "keeper/__main__.py").write_text("raise SystemExit(__file__)")
    monkeypatch.setattr(client, "_PACKAGE", shipped)
    with pytest.raises(client.KeeperError, match=f": {folder}/code-"):
        client.ask(folder, Request())


def test_why_it_cannot_start_reaches_the_caller(folder):
    (folder / JOURNAL).write_text('{"format": 99}')
    with pytest.raises(client.KeeperError, match="later release"):
        client.ask(folder, Request())


def test_a_state_folder_that_others_can_write_is_refused(folder):
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="RAYPOWER_STATE_DIR"):
        check_private(folder)


def test_a_reused_pid_is_not_taken_for_the_worker():
    me = current_process()
    assert is_alive(me)
    assert not is_alive(Process(me.pid, me.started - 1))
