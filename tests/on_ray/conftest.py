"""A local cluster that the tests of one module share. Its drivers are processes of their own."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from raypower.demo.local_cluster import local_cluster
from tests.builders import eventually
from tests.service import running

ROOT = Path(__file__).parents[2]


class Ray:
    def __init__(self, cluster):
        self.cluster, self.env = cluster, cluster.env
        [self._host] = [
            p for p in psutil.Process().children() if "raypower.demo.host" in p.cmdline()
        ]

    def run(self, *command, check=True):
        done = subprocess.run(
            list(map(str, command)), env=self.env, cwd=ROOT, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def start(self, *command):
        return running(*command, env=self.env, cwd=ROOT)

    def command(self, script, *arguments):
        return ["python", Path(__file__).parent / "drivers" / f"{script}.py", *arguments]

    def drive(self, script, *arguments):
        """Run a script of drivers/, and return what it printed after `RESULT`."""
        printed = self.run(*self.command(script, *arguments)).stdout
        return json.loads(printed.partition("RESULT ")[2].splitlines()[0])

    def job(self, verb, *arguments, check=True):
        address = self.cluster.dashboard_url
        return self.run("ray", "job", verb, "--address", address, *arguments, check=check)

    def cli(self, *arguments, check=True):
        return json.loads(self.run("raypower", *arguments, "--json", check=check).stdout)

    def caps_w(self):
        """Of every simulated GPU, read from the devices themselves."""
        return [gpu.cap_w() for gpu in self.cluster.simulated_gpus()]

    def await_a_cut(self):
        eventually(lambda: min(self.caps_w(), default=700) < 700, timeout_s=120)

    def named(self, name):
        """The latest job of this name, from the file that the coordinator keeps, or {}."""
        for path in self.cluster.folder.glob("ray/session_latest/logs/raypower-state.json"):
            jobs = json.loads(path.read_text())["jobs"]
            return next((job for job in reversed(jobs) if job["name"] == name), {})
        return {}

    def processes(self, word):
        """This cluster's own processes whose command line has the word, oldest first."""
        found = []
        for process in self._host.children(recursive=True):
            with suppress(psutil.Error):
                if word in " ".join(process.cmdline()[:3]):
                    found.append(process)
        return sorted(found, key=psutil.Process.create_time)


@pytest.fixture(scope="module")
def ray():
    with local_cluster(nodes=[{}, {}], cpus_per_node=1, dashboard=True) as cluster:
        yield Ray(cluster)
