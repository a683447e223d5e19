"""Prometheus gauges. Each agent exports its own GPUs', to keep the coordinator's work small."""

import hashlib
from collections.abc import Mapping
from urllib.parse import quote

from ray.util.metrics import Gauge

from raypower.cluster.arbiter import Arbiter
from raypower.cluster.budget_view import cluster_budgets, job_budgets
from raypower.devices.interface import is_simulated
from raypower.keeper.messages import Report

_LONGEST_LABEL = 255
_DIGEST_LENGTH = 8
_PRINTABLE_ASCII = "".join(map(chr, range(32, 127)))


def as_label(text: str) -> str:
    """One label that is not short, printable ASCII makes Ray drop all of the process's gauges."""
    label = quote(text, safe=_PRINTABLE_ASCII, errors="backslashreplace")
    if len(label) <= _LONGEST_LABEL:
        return label
    digest = hashlib.sha256(label.encode()).hexdigest()[:_DIGEST_LENGTH]
    return label[: _LONGEST_LABEL - _DIGEST_LENGTH] + digest


class _Gauges:
    def __init__(self, subject: str, tags: tuple[str, ...], meanings: Mapping[str, str]) -> None:
        self._tags = tags
        self._gauges = [
            Gauge(f"raypower_{subject}_{name}", meaning, tags) for name, meaning in meanings.items()
        ]

    def set(self, tags: tuple[str, ...], *values: float | None) -> None:
        labels = dict(zip(self._tags, map(as_label, tags), strict=True))
        for gauge, value in zip(self._gauges, values, strict=True):
            if value is not None:
                gauge.set(value, labels)


class DeviceGauges:
    def __init__(self) -> None:
        meanings = {
            "cap_watts": "The cap as read back",
            "power_watts": "The draw",
            "clock_mhz": "The clock",
            "temp_celsius": "The temperature",
            "error": "1 while its cap cannot be read or written, or is another writer's",
        }
        self._gpus = _Gauges("gpu", ("gpu", "simulated"), meanings)

    def show(self, report: Report) -> None:
        for name, device in report.devices.items():
            if (device.cap_w or 0) > 0 or device.error:
                tags, now = (name, str(is_simulated(name)).lower()), device.telemetry
                values = (device.cap_w, now.power_w, now.clock_mhz, now.temp_c)
                self._gpus.set(tags, *values, float(bool(device.error)))


class ClusterGauges:
    def __init__(self) -> None:
        job = {
            "running": "1 until the job has ended",
            "step_seconds": "The median step",
            "lead_seconds": "The largest lead of any of its GPUs",
            "straggler_rank": "The straggler's rank, or -1",
            "warnings": "How many warnings it has",
        }
        budget = {
            "limit_watts": "The limit, in GPU watts",
            "caps_watts": "The sum of the caps under it",
            "power_watts": "The draw under it",
            "shortfall_watts": "By how much the caps may exceed it",
            "pending": "1 while it is not known to hold",
        }
        self._jobs = _Gauges("job", ("job_name", "simulated"), job)
        self._budgets = _Gauges("budget", ("level", "budget", "simulated"), budget)

    def show(self, arbiter: Arbiter, now_s: float) -> None:
        tree = arbiter.administration
        simulated = str(bool(tree and tree.config.devices == "simulated")).lower()
        budgets = [(b, b["name"] or "all", simulated) for b in cluster_budgets(arbiter)]
        for job in arbiter.jobs():
            tags = (job.spec.name, str(job.config.devices == "simulated").lower())
            picture = job.attempt.recent.picture() if job.attempt else None
            if job.outcome(now_s):
                self._jobs.set(tags, 0, None, None, -1, 0)
                continue
            budgets += [(budget, *tags) for budget in job_budgets(job)[:1]]
            if picture is None:
                self._jobs.set(tags, 1, None, None, -1, len(job.warnings(now_s)))
                continue
            stragglers = (job.diagnosis() or {}).get("stragglers")
            last = stragglers[0]["rank"] if stragglers else -1
            lead_s = float(picture.lead_s.max()) if picture.has_marks else None
            self._jobs.set(tags, 1, picture.step_s, lead_s, last, len(job.warnings(now_s)))
        for budget, name, simulated in budgets:
            # A large cluster has too many nodes for a series each, but none that falls short.
            is_pending = budget["status"] == "pending"
            if budget["level"] != "node" or is_pending or len(budgets) < 256:
                values = (budget[key] for key in ("limit_w", "caps_w", "power_w", "shortfall_w"))
                self._budgets.set((budget["level"], name, simulated), *values, is_pending)
