"""A whole job on the NVML stand-in, with Ray unprivileged and the keeper as a service."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="changes user"),
]

# It may read this checkout and its Python, wherever they are, and write none of root's files.
UNPRIVILEGED = (
    *("setpriv", "--reuid=65534", "--regid=4242", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


def test_an_unprivileged_job_is_balanced_and_restored(nvidia):
    gpus, service = nvidia
    driver = Path(__file__).parent / "drivers/on_nvml.py"
    del service.env["TORCHINDUCTOR_CACHE_DIR"]
    with service.run("--group", 4242):
        done = subprocess.run(
            [*UNPRIVILEGED, sys.executable, driver],
            env=service.env | {"HOME": "/tmp", "TMPDIR": "/tmp", "PYTHONDONTWRITEBYTECODE": "1"},
            cwd="/tmp",
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-5000:]
    result = json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])
    assert (result["uid"], result["may_write"]) == (65534, False)
    assert result["caps_w"][0] < 620 < result["caps_w"][1]
    assert result["ids"] == ["GPU-0", "GPU-1"]
    assert gpus.caps() == [650_000] * 2
