"""The state that users query: plain, JSON-ready values. docs/state.md describes each field."""

from typing import Any

import numpy as np

import raypower
from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.budget_view import cluster_budgets, job_budgets
from raypower.coordinator.gpu_names import bare
from raypower.coordinator.levels import strays
from raypower.coordinator.tenants.training.attempt import Attempt
from raypower.coordinator.tenants.training.job import Job
from raypower.protocol.ids import SIMULATED
from raypower.report.fields import Fields

SCHEMA = 1
_TIMES = ("lead_s", "host_s", "forward_s", "backward_s", "wait_s")


def no_coordinator() -> Fields:
    return {"schema": SCHEMA, "coordinator": None, "budgets": [], "jobs": []}


def describe(arbiter: Arbiter, now_s: float) -> Fields:
    tree = arbiter.administration
    return {
        "schema": SCHEMA,
        "coordinator": {
            "version": raypower.__version__,
            "lasting": tree is not None,
            "simulated": tree is not None and tree.config.devices == "simulated",
            "warnings": _warnings(arbiter, now_s),
        },
        "budgets": cluster_budgets(arbiter),
        "jobs": [describe_job(job, now_s) for job in arbiter.jobs()],
    }


def describe_job(job: Job, now_s: float) -> Fields:
    config, attempt = job.config, job.attempt
    summary = attempt.window.summary() if attempt else None
    findings = describe_findings(job, now_s)
    stragglers = findings["diagnosis"] and findings["diagnosis"]["stragglers"]
    return {
        "id": job.spec.id,
        "name": job.spec.name,
        "mode": config.mode,
        "policy": config.policy,
        "priority": config.priority,
        "simulated": config.devices == "simulated",
        "phase": job.phase(now_s),
        "started_s": job.spec.started_s,
        "restarts": job.restarts,
        "step": attempt.step if attempt else None,
        "step_s": summary.step_s if summary else None,
        "straggler": stragglers[0]["rank"] if stragglers else None,
        **findings,
        "budgets": job_budgets(job),
        "gpus": describe_gpus(attempt) if attempt else [],
        "decisions": list(job.decisions),
        "record": job.driver.record,
        "summary": job.driver.summary,
    }


def describe_findings(job: Job, now_s: float) -> Fields:
    control = job.attempt.control if job.attempt else None
    return {
        "control": control.kind.value if control else None,
        "control_reason": control.reason if control else None,
        "warnings": job.warnings(now_s),
        "diagnosis": job.diagnosis(),
        "proof": job.steering.controller.proof if job.steering else job.proof,
    }


def describe_gpus(attempt: Attempt) -> list[Fields]:
    times_s: Any = np.full((attempt.world_size, len(_TIMES)), np.nan)
    summary, phases_s = attempt.window.summary(), attempt.phases_s()
    if summary and phases_s is not None and not attempt.problem:
        times_s[:] = np.column_stack([summary.lead_s, summary.start_s, phases_s])
    times_s = np.where(np.isnan(times_s), np.array(None), times_s).tolist()
    gpus = []
    for index, (site, name) in sorted(attempt.ranks.items()):
        device = attempt.devices.get(index) or site.device(name)
        sensors = device.telemetry
        gpu = {
            "rank": index,
            "id": name and bare(name),
            "node": site.key.removesuffix(SIMULATED),
            "host": site.host,
            "cap_w": device.cap_w,
            "found_w": attempt.found_w.get(index),
            "enforced_w": sensors.enforced_w,
            "power_w": sensors.power_w,
            "clock_mhz": sensors.clock_mhz,
            "temp_c": sensors.temp_c,
            "throttle": None if sensors.throttle is None else list(sensors.throttle),
        }
        gpu.update(zip(_TIMES, times_s[index], strict=True))
        gpus.append(gpu)
    return gpus


def _warnings(arbiter: Arbiter, now_s: float) -> list[str]:
    warnings = [arbiter.trouble] if arbiter.trouble else []
    tree = arbiter.administration
    if tree and not arbiter.awaited() and (names := strays(tree.config, tree.members)):
        warnings.append(f"no node or group has these names of the config: {', '.join(names)}")
    for node in arbiter.unwatched(now_s):
        host = arbiter.watched[node].host
        warnings.append(
            f"node {node[:8]} ({host}) does not answer, and may still have a job's caps; "
            "if that lasts after the job has ended, run `raypower restore` there"
        )
    for site in arbiter.sites.values():
        if site.budget_id and not arbiter.administration:
            warnings.append(
                f"node {site.key[:8]} ({site.host}) keeps caps for budgets that are no longer up; "
                "run `raypower up CONFIG`, or `raypower down --force`"
            )
        warnings += [f"node {site.key[:8]} ({site.host}): {text}" for text in site.warnings]
    return warnings[:20]
