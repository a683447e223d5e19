"""The process that holds a local cluster. When its stdin closes, it ends all that it started."""

import ctypes
import json
import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from raypower.keeper.folder import STATE_DIR_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36


def main(folder: str, shape: str) -> None:
    # Ray's processes inherit stdout, and only the one line below may go to the parent.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux":
        # Keepers leave their parents. This way they stay among our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start() -> None:
        try:
            print(json.dumps(_start_ray(**json.loads(shape))), file=answer, flush=True)
        except BaseException:
            traceback.print_exc()
        answer.close()

    def end_with_parent() -> None:
        sys.stdin.read()
        _end(folder)

    waiter = threading.Thread(target=end_with_parent)
    waiter.start()
    start()
    while True:
        _reap_orphans()


def _start_ray(
    nodes: list[dict[str, Any]], cpus_per_node: int, dashboard: bool
) -> dict[str, str | None]:
    from ray.cluster_utils import Cluster

    cluster: Any = Cluster(shutdown_at_exit=False)
    state_root = os.environ[STATE_DIR_VARIABLE]
    for index, options in enumerate(nodes):
        # As if on hosts of their own. In one folder, each would delete the others' working dirs.
        os.environ[STATE_DIR_VARIABLE] = f"{state_root}/{index}"
        own = {} if index else {"include_dashboard": dashboard, "dashboard_port": 0}
        cluster.add_node(
            num_cpus=cpus_per_node, runtime_env_dir_name=f"runtime-{index}", **own, **options
        )
    url = f"http://{cluster.head_node.webui_url}" if dashboard else None
    return {"address": cluster.address, "dashboard_url": url}


def _reap_orphans() -> None:
    try:
        os.wait()
    except ChildProcessError:
        time.sleep(0.2)


def _end(folder: str) -> NoReturn:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
