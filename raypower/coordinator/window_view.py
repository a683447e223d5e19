"""The budget windows in `state()`, and the levels that each one limits."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from raypower.budget import windows
from raypower.coordinator.administration import Administration
from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.budget_view import job_budgets
from raypower.coordinator.levels import Level, is_called
from raypower.coordinator.stuck import Cause, Stuck
from raypower.coordinator.tenants.training.job import Job
from raypower.protocol.ids import LevelName
from raypower.protocol.state import BudgetState, WindowState
from raypower.protocol.windows import Window

_MOST_CAUSES = 5


class _Reach(NamedTuple):
    """How low a level's caps could go as things stand, and why no lower."""

    level: Level
    least_w: float
    why: list[str]


def budgets_under(
    arbiter: Arbiter, window: Window, levels: Sequence[BudgetState]
) -> list[BudgetState]:
    """The states of the levels that the window limits. `levels` is `cluster_budgets(arbiter)`."""
    if LevelName.parse(window.level).kind == "job":
        job = _job_of(arbiter, window)
        return job_budgets(job)[:1] if job else []
    tree = arbiter.administration
    if tree is None:
        return []
    pairs = zip(tree.levels, levels, strict=True)
    return [state for level, state in pairs if is_called(level, window.level, tree.members)]


def describe_windows(arbiter: Arbiter) -> list[WindowState]:
    """The earliest comes first."""
    in_order = sorted(arbiter.saved.windows, key=lambda window: window.from_s)
    # A level may have many windows, and thousands of GPUs to look at for each.
    reaches = cache(partial(_reaches, arbiter))
    return [_describe(arbiter, window, reaches(window.level, window.force)) for window in in_order]


def describe_window(arbiter: Arbiter, window: Window) -> WindowState:
    return _describe(arbiter, window, _reaches(arbiter, window.level, window.force))


def _describe(arbiter: Arbiter, window: Window, reaches: list[_Reach]) -> WindowState:
    if LevelName.parse(window.level).kind == "job":
        shortfall_w, why = _obstacles_of_job(_job_of(arbiter, window), window)
    else:
        shortfall_w, why = _obstacles_of_levels(reaches, window)
    return {
        "id": window.id,
        "level": window.level,
        "limit_w": window.limit_w,
        "wall_limit_w": None if window.overhead_w is None else window.limit_w + window.overhead_w,
        "from_s": window.from_s,
        "until_s": window.until_s,
        "ramp_s": window.ramp_s,
        "force": window.force,
        "phase": windows.phase(window, arbiter.wall_clock()),
        "shortfall_w": shortfall_w,
        "why": why,
    }


def _job_of(arbiter: Arbiter, window: Window) -> Job | None:
    job_id = LevelName.parse(window.level).name
    return next((job for job in arbiter.jobs() if job.id == job_id), None)


def _obstacles_of_levels(reaches: list[_Reach], window: Window) -> tuple[float, list[str]]:
    """By how much, and why, the window's limit is out of reach as things stand."""
    if not reaches:
        return 0.0, [f"no node or group now goes by the name {window.level}"]
    cut = windows.Cut(window, 1.0)
    over_w, why = max(
        (least_w - cut.limit_w(level.standing_w, level.overhead_w), why)
        for level, least_w, why in reaches
    )
    return (over_w, why) if over_w > 0 else (0.0, [])


def _obstacles_of_job(job: Job | None, window: Window) -> tuple[float, list[str]]:
    if job is None or job.attempt is None or job.steering is None:
        return 0.0, ["the job is not under control"]
    is_kept = job.is_frozen and not window.force
    least_w = float(job.attempt.held_w().sum() if is_kept else job.steering.floor_w.sum())
    if least_w <= window.limit_w:
        return 0.0, []
    why = "the job is paused" if is_kept else f"its GPUs need {least_w:.0f} W at their floors"
    return least_w - window.limit_w, [why]


def _reaches(arbiter: Arbiter, name: str, force: bool) -> list[_Reach]:
    """One for each of the administrator's levels that goes by this name."""
    tree = arbiter.administration
    if tree is None:
        return []
    paused = [job for job in arbiter.jobs() if force and job.is_frozen]
    floors_w = {device: w for job in paused for device, w in _floors_w(job).items()}
    return [_reach(tree, level, floors_w) for level in tree.levels_named(name)]


def _reach(tree: Administration, level: Level, floors_w: dict[str, float]) -> _Reach:
    """`floors_w` has the GPUs of paused jobs, if the window may cut them."""
    least_w = 0.0
    counts: Counter[Stuck] = Counter()
    for name in level.devices:
        stuck = tree.survey.stuck.get(name)
        if name in floors_w:
            least_w += floors_w[name]
        elif stuck is None or stuck.cause is not Cause.NOT_YET_HELD:
            least_w += tree.survey.least_w.get(name, 0.0)
            counts[stuck or Stuck(Cause.AT_FLOOR)] += 1
    return _Reach(level, least_w, explain(counts))


def explain(counts: Counter[Stuck]) -> list[str]:
    """Why GPUs could go no lower, for a cut that may be yet to come."""
    at_floor = Stuck(Cause.AT_FLOOR)
    why = [f"{n} GPUs {stuck}" for stuck, n in counts.most_common() if stuck != at_floor]
    return why[:_MOST_CAUSES] or ["every GPU would be at its floor"]


def _floors_w(job: Job) -> dict[str, float]:
    if job.steering is None:
        return {}
    ids = (gpu.id for gpu in job.steering.gpus)
    return dict(zip(ids, job.steering.floor_w.tolist(), strict=True))
