import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests import stand_ins
from tests.service import Service

# Importing torch's compiler would leave this folder in /tmp.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/inductor")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def short_path():
    """A temporary folder that all may enter. pytest's own are too deep for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="rp-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return stand_ins.build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvidia(nvml, short_path):
    """Two GPUs that an administrator has capped at 650 W, and a keeper service to be run."""
    gpus = stand_ins.Gpus(short_path / "gpus", nvml, [650_000] * 2)
    return gpus, Service(short_path, gpus.env)
