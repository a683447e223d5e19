"""The gauges of the jobs and the budgets."""

from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.budget_view import cluster_budgets, job_budgets
from raypower.gauges import Gauges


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
        self._jobs = Gauges("job", ("job_name", "simulated"), job)
        self._budgets = Gauges("budget", ("level", "budget", "simulated"), budget)

    def show(self, arbiter: Arbiter, now_s: float) -> None:
        tree = arbiter.administration
        simulated = str(bool(tree and tree.config.devices == "simulated")).lower()
        budgets = [(b, b["name"] or "all", simulated) for b in cluster_budgets(arbiter)]
        for job in arbiter.jobs():
            tags = (job.spec.name, str(job.config.devices == "simulated").lower())
            summary = job.attempt.window.summary() if job.attempt else None
            if job.outcome(now_s):
                self._jobs.set(tags, 0, None, None, -1, 0)
                continue
            budgets += [(budget, *tags) for budget in job_budgets(job)[:1]]
            if summary is None:
                self._jobs.set(tags, 1, None, None, -1, len(job.warnings(now_s)))
                continue
            stragglers = (job.diagnosis() or {}).get("stragglers")
            last = stragglers[0]["rank"] if stragglers else -1
            lead_s = float(summary.lead_s.max()) if summary.has_marks else None
            self._jobs.set(tags, 1, summary.step_s, lead_s, last, len(job.warnings(now_s)))
        for budget, name, simulated in budgets:
            # A large cluster has too many nodes for a series each, but none that falls short.
            is_pending = budget["status"] == "pending"
            if budget["level"] != "node" or is_pending or len(budgets) < 256:
                values = (budget[key] for key in ("limit_w", "caps_w", "power_w", "shortfall_w"))
                self._budgets.set((budget["level"], name, simulated), *values, is_pending)
