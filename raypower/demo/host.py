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
from typing import NoReturn

import psutil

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


def _start_ray(nodes: int, cpus_per_node: int, dashboard: bool) -> dict[str, str | None]:
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    head = cluster.add_node(num_cpus=cpus_per_node, include_dashboard=dashboard, dashboard_port=0)
    for _ in range(nodes - 1):
        cluster.add_node(num_cpus=cpus_per_node)
    url = f"http://{head.webui_url}" if dashboard else None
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
