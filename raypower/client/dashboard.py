"""Reaching the coordinator through Ray's dashboard alone, as `ray job submit` does."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ray.exceptions import RayError
from ray.job_submission import JobSubmissionClient
from ray.util import state as ray_state
from ray.util.state.exception import RayStateApiException

from raypower import actors
from raypower.client import relay
from raypower.protocol.state import no_coordinator
from raypower.report.fields import Fields

_POLL_S = 0.3
_JOB_TIMEOUT_S = 180.0
_SOURCE_VARIABLE = "RAYPOWER_RELAY"


class DashboardError(ConnectionError):
    """The dashboard did not answer, or refused."""


class _Client(JobSubmissionClient):
    def read_log(self, node_id: str | None, name: str) -> Fields | None:
        """`ray.util.state.get_log` asks the same route, and needs the head's port to find it."""
        query = {"node_id": node_id, "filename": name, "lines": -1}
        response = self._do_request("GET", "/api/v0/logs/file", params=query, timeout=30)
        with suppress(ValueError):
            # It is served as text with no charset, which `response.json()` takes for Latin-1.
            return dict(json.loads(response.content)) if response.ok else None
        return None


class DashboardLine:
    """Reads the state from a file that the coordinator keeps, and sends a request as a job."""

    def __init__(self, address: str) -> None:
        # Ray's clients would otherwise prefer RAY_ADDRESS to the address that they are given.
        self._address = os.environ["RAY_API_SERVER_ADDRESS"] = address

    def state(self) -> Fields:
        with self._asking():
            return self._state()

    def send(self, request: Fields) -> Fields:
        with self._asking():
            return self._send(request)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError, RayError, RayStateApiException) as error:
            cause = " ".join(str(error).split())[:400]
            raise DashboardError(f"the dashboard at {self._address} failed: {cause}") from None

    def _state(self) -> Fields:
        client = _Client(self._address)
        alive = [("name", "=", actors.COORDINATOR), ("state", "=", "ALIVE")]
        for actor in ray_state.list_actors(self._address, filters=alive):  # type: ignore[arg-type]
            if actor.ray_namespace != actors.NAMESPACE:
                continue
            # A coordinator that has only just started has not written it yet.
            for _ in range(20):
                now = client.read_log(actor.node_id, actors.STATE_FILE)
                if now:
                    return now
                time.sleep(_POLL_S)
            raise ConnectionError(
                "the coordinator runs, and its state cannot be read from its node"
            )
        return dict(no_coordinator())

    def _send(self, request: Fields) -> Fields:
        client = _Client(self._address)
        program = f"import os; exec(os.environ[{_SOURCE_VARIABLE!r}])"
        variables = {
            _SOURCE_VARIABLE: Path(relay.__file__).read_text(),
            # Ray expands variables in these values, and a user's text must stay text.
            relay.REQUEST_VARIABLE: json.dumps(request).replace("$", "\\u0024"),
        }
        job = client.submit_job(
            entrypoint=f"python -c {shlex.quote(program)}", runtime_env={"env_vars": variables}
        )
        deadline_s = time.monotonic() + _JOB_TIMEOUT_S
        while not client.get_job_status(job).is_terminal():
            if time.monotonic() > deadline_s:
                client.stop_job(job)
                return {"error": f"Ray job {job}, which carries the request, did not end in time"}
            time.sleep(_POLL_S)
        answer = client.get_job_logs(job).partition(f"\n{relay.ANSWER_MARK}")[2]
        if not answer:
            return {"error": f"the request failed on the cluster; see `ray job logs {job}`"}
        client.delete_job(job)
        return relay.unpacked(answer)
