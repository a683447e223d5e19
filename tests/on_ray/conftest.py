"""A local cluster that the tests of one module share. Its drivers are processes of their own."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from raypower.demo.local_cluster import local_cluster
from raypower.devices.simulated import SimulatedGpu

ROOT = Path(__file__).parents[2]


class Ray:
    def __init__(self, cluster):
        self.cluster = cluster
        self.env = cluster.env

    def run(self, *command, check=True):
        done = subprocess.run(
            list(map(str, command)), env=self.env, cwd=ROOT, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    @contextmanager
    def start(self, *command):
        with psutil.Popen(list(map(str, command)), env=self.env, cwd=ROOT) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.kill()

    def command(self, script, *arguments):
        return ["python", Path(__file__).parent / "drivers" / f"{script}.py", *arguments]

    def drive(self, script, *arguments):
        """Run a script of drivers/, and return what it printed after `RESULT`."""
        printed = self.run(*self.command(script, *arguments)).stdout
        return json.loads(printed.partition("RESULT ")[2].splitlines()[0])

    def job(self, verb, *arguments, check=True):
        address = self.cluster.dashboard_url
        return self.run("ray", "job", verb, "--address", address, *arguments, check=check)

    def caps_w(self):
        """Of every simulated GPU, read from the devices themselves."""
        files = sorted(self.cluster.state_dir.glob("*/sim-*.json"))
        return [SimulatedGpu(file.parent, file.stem).cap_w() for file in files]


@pytest.fixture(scope="module")
def ray():
    with local_cluster(nodes=2, cpus_per_node=1, dashboard=True) as cluster:
        yield Ray(cluster)
