"""Takes one request to the coordinator, from a Ray driver.

From a laptop, this file's own text is submitted as a job. So it must need no raypower on the
cluster, unless it has to start a coordinator.
"""

import base64
import json
import os
import time
import zlib
from contextlib import suppress
from typing import Any

REQUEST_VARIABLE = "RAYPOWER_REQUEST"
ANSWER_MARK = "raypower-answer "

_TIMEOUT_S = 60.0
_INSTALL = "it could not start; check that the head node has raypower installed"
_UPGRADE_NODE = "upgrade its raypower, if that is earlier than the coordinator's"


def send(request: dict[str, Any]) -> dict[str, Any]:
    """`start` starts a coordinator if there is none, `replace` always, and `end` ends it after."""
    import ray

    try:
        handle = _coordinator(request)
        answer: dict[str, Any] = (
            ray.get(handle.command.remote(request=request), timeout=_TIMEOUT_S)
            if handle
            else _without_coordinator(request)
        )
    except (ValueError, ImportError) as error:
        return {"error": str(error)}
    except ray.exceptions.RayError as error:
        remedy = _INSTALL if getattr(error, "actor_init_failed", False) else "try again"
        return {"error": f"the coordinator does not answer ({type(error).__name__}); {remedy}"}
    if "task" in answer:
        return _result_of_query(answer)
    deadline_s = time.monotonic() + _TIMEOUT_S
    for node, task in answer.get("nodes", {}).items():
        try:
            answer["nodes"][node] = ray.get(task, timeout=max(0.1, deadline_s - time.monotonic()))
        except ray.exceptions.RayError as error:
            cause = f"node {node[:8]} did not answer ({type(error).__name__}); run this on the node"
            if isinstance(error, ray.exceptions.RayTaskError):
                cause += f", or {_UPGRADE_NODE}"
            answer["nodes"][node] = {"host": node[:8], "errors": [cause]}
    if request.get("verb") == "restore" and "nodes" in answer:
        _confirm(handle, request, answer)
    if request.get("end") and "error" not in answer and not answer.get("stays"):
        ray.kill(handle, no_restart=True)
    return answer


def packed(answer: dict[str, Any]) -> str:
    """One line for a job's log. A year of energy is megabytes, and zlib's checksum shows a cut."""
    return base64.b64encode(zlib.compress(json.dumps(answer).encode())).decode()


def unpacked(text: str) -> dict[str, Any]:
    """From what follows `ANSWER_MARK` in the log. Raises `ValueError` unless it is whole."""
    try:
        return dict(json.loads(zlib.decompress(base64.b64decode(text.partition("\n")[0]))))
    except (ValueError, zlib.error):
        raise ValueError("the answer arrived cut short; try again") from None


def _result_of_query(answer: dict[str, Any]) -> dict[str, Any]:
    """A task reads the energy history. The coordinator adds the warnings of its own writing."""
    import ray

    try:
        result: dict[str, Any] = ray.get(answer["task"], timeout=_TIMEOUT_S)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(answer["task"])
        return {"error": "the head node did not read the history in time; ask for a shorter range"}
    except ray.exceptions.RayError as error:
        cause = f"the head node could not read the history ({type(error).__name__})"
        return {"error": f"{cause}; check that it has this release of raypower, and try again"}
    return result | {"warnings": [*answer.get("warnings", ()), *result.get("warnings", ())]}


def _without_coordinator(request: dict[str, Any]) -> Any:
    if request["verb"] == "doctor":
        return _installed().examine_cluster()
    if not hasattr(_installed(), "query_history"):
        raise ImportError("the head node's raypower keeps no energy history; upgrade it")
    return _installed().query_history(request)


def restored_hosts(nodes: dict[str, dict[str, Any]]) -> list[tuple[str, list[str]]]:
    """Takes the GPUs out of each node's outcome, and returns those of the nodes restored."""
    hosts = []
    for node in nodes.values():
        gpus = node.pop("gpus", [])
        if not node["errors"] and all(device["done"] for device in node["devices"]):
            hosts.append((node["host"], gpus))
    return hosts


def _confirm(handle: Any, request: dict[str, Any], answer: dict[str, Any]) -> None:
    """Tell the coordinator which hosts are restored, so that it names only the others."""
    import ray

    arguments = {"hosts": restored_hosts(answer["nodes"]), "forget": bool(request.get("forget"))}
    confirmation = request | {"verb": "restored", "arguments": arguments}
    with suppress(ray.exceptions.RayError):
        rest = ray.get(handle.command.remote(request=confirmation), timeout=_TIMEOUT_S)
        answer["departed"] = rest.get("departed", answer["departed"])
        answer["stays"] = rest.get("stays")


def _coordinator(request: dict[str, Any]) -> Any:
    """A query makes do with None: a coordinator that starts takes up its saved budgets."""
    import ray

    if request.get("replace"):
        return _installed().replace_coordinator()
    try:
        return ray.get_actor("coordinator", namespace="raypower")
    except ValueError:
        if request.get("verb") in ("doctor", "energy"):
            return None
        if not request.get("start"):
            remedy = "attach a job, or run `raypower up`"
            raise ValueError(f"no raypower coordinator runs; {remedy}") from None
    return _installed().start_coordinator()


def _installed() -> Any:
    try:
        # Every release has this module.
        from raypower.cluster import coordinator
    except ImportError:
        raise ImportError("this needs raypower installed on the cluster's head node") from None
    return coordinator


if __name__ == "__main__":
    import ray

    ray.init(log_to_driver=False)
    line = packed(send(json.loads(os.environ[REQUEST_VARIABLE])))
    # One write, so that nothing of Ray's own gets into the line.
    print(f"\n{ANSWER_MARK}{line}\n", end="", flush=True)
