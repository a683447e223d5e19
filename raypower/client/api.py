"""Querying and steering the coordinator."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import ray

from raypower import actors
from raypower.client import relay
from raypower.config import ConfigError
from raypower.keeper.doctor import BUDGET_CHECK
from raypower.protocol import commands
from raypower.protocol.ids import LevelName
from raypower.protocol.state import no_coordinator
from raypower.report.fields import Fields

_POLL_S = 0.2


class Line(Protocol):
    """A way to reach the coordinator."""

    def state(self) -> Fields: ...

    def send(self, request: Fields) -> Fields: ...


class DriverLine:
    """As a Ray driver. If Ray is not initialised, it joins the cluster at `RAY_ADDRESS` or here."""

    def __init__(self) -> None:
        if not ray.is_initialized():
            ray.init(address="auto")

    def state(self) -> Fields:
        try:
            handle = ray.get_actor(actors.COORDINATOR, namespace=actors.NAMESPACE)
            call: Any = handle.state.options(max_task_retries=3).remote()
            found: Any = ray.get(call, timeout=2 * actors.CALL_TIMEOUT_S)
        except (ValueError, ray.exceptions.ActorDiedError):
            return dict(no_coordinator())
        return dict(found)

    def send(self, request: Fields) -> Fields:
        return relay.send(request)


def command(line: Line, asked: commands.Command, **manner: bool) -> Fields:
    """Raises `ConfigError` with the coordinator's reason if it refuses."""
    answer = line.send(commands.as_request(asked) | manner)
    if "error" in answer:
        raise ConfigError(answer["error"])
    return answer


def await_state(line: Line, is_done: Callable[[Fields], bool], wait_s: float) -> Fields:
    """The first state that `is_done`, or the last within the time."""
    deadline_s = time.monotonic() + wait_s
    now = line.state()
    while not is_done(now) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        now = line.state()
    return now


def bring_up(line: Line, settings: Fields | None, replace: bool) -> Fields:
    """With no settings or empty ones, it starts without limits only if that lifts no budget."""
    if settings == {}:
        _check_no_keeper_has_budgets(line)
    answer = command(line, commands.Up(settings, keep=replace), start=True, replace=replace)
    if not answer.get("unsaved"):
        return answer
    _check_no_keeper_has_budgets(line)
    return command(line, commands.Up({}))


def _check_no_keeper_has_budgets(line: Line) -> None:
    for node in command(line, commands.Doctor())["nodes"].values():
        if any(check["name"] == BUDGET_CHECK for check in node.get("checks", ())):
            raise ConfigError(
                f"{node['host']} keeps caps for an administrator's budgets, which a missing or "
                "empty config would lift; run `raypower up CONFIG` with those budgets to keep "
                "them, or `raypower down --force` to end them"
            )


def change_budget(line: Line, level: str, watts: object, wall: bool, wait_s: float) -> list[Fields]:
    """Returns the budgets of that level, once they are in force or the time is up."""
    job = command(line, commands.SetBudget(level, watts, wall)).get("job")
    named = f"job:{job}" if job else level
    now = await_state(line, lambda now: is_in_force(now, named), wait_s)
    return budgets_of(now, named)


def budgets_of(now: Fields, level: str | None) -> list[Fields]:
    """Those of one level, or with None, all."""
    kind, name = LevelName.parse(level or "")
    jobs = [j for j in now["jobs"] if not level or (kind == "job" and name in (j["id"], j["name"]))]
    levels = [
        b for b in now["budgets"] if not level or (b["level"] == kind and _is_called(b, name))
    ]
    return levels + [budget for job in jobs for budget in job["budgets"][:1]]


def is_in_force(now: Fields, level: str | None = None) -> bool:
    budgets = budgets_of(now, level) if level else now["budgets"]
    return now["coordinator"] is not None and all(b["status"] != "pending" for b in budgets)


def change_mode(line: Line, job: str, mode: str, wait_s: float) -> Fields:
    """Returns the job's state, once its workers have their verdict or the time is up."""
    job_id = command(line, commands.SetMode(job, mode))["job"]

    def find(now: Fields) -> Fields:
        return next((dict(job) for job in now["jobs"] if job["id"] == job_id), {})

    return find(
        await_state(line, lambda now: find(now).get("phase", "starting") != "starting", wait_s)
    )


def _is_called(budget: Fields, name: str) -> bool:
    is_node = budget["level"] == "node" and budget["name"].startswith(name)
    return is_node or (name or None) in (budget["name"], budget["host"])


def state() -> Fields:
    """The budgets and the running and recent jobs, as a plain dict. It starts nothing.

    If Ray is not initialised, it joins the cluster at `RAY_ADDRESS`, or else the one on this
    machine, and raises `ConnectionError` if there is none. So do the functions below.
    """
    return DriverLine().state()


def set_budget(
    level: str, watts: float | str | None, *, wall: bool = False, wait_s: float = 15.0
) -> list[Fields]:
    """Set the budget of `cluster`, `group:NAME`, `node:NAME` or `job:NAME`. None removes it.

    Returns that level's budgets as `state()` has them, once in force or after `wait_s`.
    An impossible budget raises `ConfigError`.
    """
    return change_budget(DriverLine(), level, watts, wall, wait_s)


def set_mode(job: str, mode: str, *, wait_s: float = 15.0) -> Fields:
    """Change the mode of the running job of this id or name. Returns the job's state."""
    return change_mode(DriverLine(), job, mode, wait_s)


def pause(job: str) -> None:
    """Freeze a running job's caps."""
    command(DriverLine(), commands.Pause(job))


def resume(job: str) -> None:
    """Let a paused job's caps move again."""
    command(DriverLine(), commands.Resume(job))
