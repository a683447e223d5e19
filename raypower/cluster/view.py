"""The state that users query: plain, JSON-ready values. docs/state.md describes each field."""

from typing import Any

import raypower
from raypower.cluster.attempt import Attempt, Rank
from raypower.cluster.job import Job
from raypower.control.ledger import Budget

SCHEMA = 1


def no_coordinator() -> dict[str, Any]:
    return {"schema": SCHEMA, "coordinator": None, "jobs": []}


def describe(jobs: list[Job], now_s: float) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "coordinator": {"version": raypower.__version__},
        "jobs": [_job(job, now_s) for job in jobs],
    }


def _job(job: Job, now_s: float) -> dict[str, Any]:
    config, attempt = job.spec.config, job.current()
    ended = job.outcome(now_s) is not None or (attempt is not None and attempt.ended)
    return {
        "id": job.spec.id,
        "name": job.spec.name,
        "mode": config.mode,
        "policy": config.policy,
        "simulated": config.devices == "simulated",
        "phase": job.phase(now_s),
        "started_s": job.spec.started_s,
        "restarts": job.restarts,
        "warnings": job.warnings(),
        "step": attempt.step if attempt else None,
        "step_s": attempt.recent.step_s() if attempt else None,
        "straggler": attempt.recent.straggler() if attempt else None,
        "budgets": [_budget(*pair, ended) for pair in attempt.budgets()] if attempt else [],
        "gpus": _gpus(attempt) if attempt else [],
        "decisions": [{"step": step, "reason": reason} for step, reason in job.decisions],
    }


def _budget(budget: Budget, shortfall_w: float, ended: bool) -> dict[str, Any]:
    return {
        "level": "node" if budget.node else "job",
        "node": budget.node,
        "limit_w": float(budget.limit_w),
        "status": "ended" if ended else "pending" if shortfall_w else "in-force",
        "shortfall_w": 0.0 if ended else float(shortfall_w),
    }


def _gpus(attempt: Attempt) -> list[dict[str, Any]]:
    lead_s = attempt.recent.lead_s()
    return [
        _gpu(rank, None if lead_s is None else float(lead_s[index]))
        for index, rank in sorted(attempt.ranks.items())
    ]


def _gpu(rank: Rank, lead_s: float | None) -> dict[str, Any]:
    sensors = rank.device.telemetry
    return {
        "rank": rank.worker.rank,
        "id": rank.worker.device,
        "node": rank.node,
        "host": rank.host,
        "cap_w": rank.device.cap_w,
        "found_w": rank.hold.found_w if rank.hold else None,
        "power_w": sensors.power_w,
        "clock_mhz": sensors.clock_mhz,
        "temp_c": sensors.temp_c,
        "lead_s": lead_s,
    }
