"""`raypower keeper` as a process of its own, and workers for it to watch."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count

import psutil

from raypower.keeper.client import KeeperError, exchange
from raypower.keeper.folder import LOCK
from raypower.keeper.process import find_process, is_alive
from raypower.protocol.grants import Grant, GrantId, Seat
from raypower.protocol.keeper import Claim, Request
from tests.builders import eventually

CLI = [sys.executable, "-m", "raypower.cli"]


@contextmanager
def running(*command, **options):
    with psutil.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def kill_keeper(folder):
    with suppress(FileNotFoundError, ValueError):
        if keeper := find_process(int((folder / LOCK).read_text())):
            psutil.Process(keeper.pid).kill()
            eventually(lambda: not is_alive(keeper))


class Service:
    """Holds devices for one job, whose `worker` the test may kill."""

    def __init__(self, folder, env):
        self.folder, self.socket = folder / "service", folder / "keeper.sock"
        own = {
            "RAYPOWER_KEEPER_SOCKET": str(self.socket),
            "RAYPOWER_STATE_DIR": str(folder / "own"),
        }
        self.env, self._numbers = os.environ | own | env, count(1)

    @contextmanager
    def run(self, *flags, cli=CLI):
        command = [*cli, "keeper", "--state-dir", self.folder, *flags]
        with running(*command, env=self.env) as self.process, running("sleep", 600) as self.worker:
            eventually(self._answers)
            yield self

    def cli(self, *arguments):
        command = [*CLI, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def ask(self, **fields):
        return exchange(self.socket, Request(**fields))

    def claim(self, *names, **limits):
        worker = find_process(self.worker.pid)
        return self.ask(claim=[Claim(seat=Seat("job", n), worker=worker, **limits) for n in names])

    def grant(self, caps_w):
        caps = tuple((Seat("job", name), cap_w) for name, cap_w in caps_w.items())
        return self.ask(grant=Grant(GrantId(1, next(self._numbers)), caps))

    def sensed(self, name):
        """The device's report, once its sensors have been read."""

        def report():
            device = self.ask(read=[name]).devices[name]
            return device.telemetry.temp_c and device

        return eventually(report)

    def _answers(self):
        assert self.process.poll() is None
        with suppress(KeeperError):
            return self.ask()
        return None
