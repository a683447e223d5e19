"""The gauges of the jobs and the budgets."""

from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.budget_view import cluster_budgets, job_budgets
from raypower.coordinator.tenants.training import status
from raypower.coordinator.tenants.training.job import Job
from raypower.gauges import Counters, Gauges
from raypower.report.history.entries import IDLE, UNMANAGED

# With more budgets than this, a node has a series only while it falls short.
_MOST_SERIES = 256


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
            "power_age_seconds": "The age of the oldest reading in that draw",
            "shortfall_watts": "By how much the caps may exceed it",
            "pending": "1 while it is not known to hold",
        }
        self._jobs = Gauges("job", ("job_name", "simulated"), job)
        self._budgets = Gauges("budget", ("level", "budget", "simulated"), budget)
        self._energy = Counters(
            "job_energy_joules", "The energy of its GPUs", ("job_name", "team", "simulated")
        )

    def show(self, arbiter: Arbiter, now_s: float) -> None:
        tree = arbiter.administration
        simulated = _label(tree is not None and tree.is_simulated)
        budgets = [(b, b["name"] or "all", simulated) for b in cluster_budgets(arbiter)]
        for job in arbiter.jobs():
            tags = (job.spec.name, _label(job.config.devices == "simulated"))
            if job.outcome(now_s):
                self._jobs.set(tags, 0, None, None, -1, 0)
            else:
                self._show_running(job, tags)
                budgets += [(budget, *tags) for budget in job_budgets(job)[:1]]
        self._show_energy(arbiter)
        for budget, name, simulated in budgets:
            is_pending = budget["status"] == "pending"
            if budget["level"] != "node" or is_pending or len(budgets) < _MOST_SERIES:
                watts = (budget["limit_w"], budget["caps_w"], budget["power_w"])
                labels = (budget["level"], name, simulated)
                age_s = budget["power_age_s"]
                self._budgets.set(labels, *watts, age_s, budget["shortfall_w"], is_pending)

    def _show_energy(self, arbiter: Arbiter) -> None:
        """Jobs of one name and team share a series. Idle and unmanaged GPUs have one each."""
        specs = {job.id: job.spec for job in arbiter.jobs()}
        totals: dict[object, tuple[tuple[str, ...], float]] = {}
        for (user, is_simulated), tally in arbiter.metering.tallies.items():
            spec = specs.get(user)
            if spec or user in (IDLE, UNMANAGED):
                name = spec.name if spec else user
                team = str(spec.settings.get("team") or "") if spec else user
                totals[user, is_simulated] = ((name, team, _label(is_simulated)), tally.energy_j)
        self._energy.follow(totals)

    def _show_running(self, job: Job, tags: tuple[str, str]) -> None:
        warnings = len(status.warnings(job))
        summary = job.attempt.window.summary() if job.attempt else None
        if summary is None:
            self._jobs.set(tags, 1, None, None, -1, warnings)
            return
        diagnosis = status.diagnosis(job)
        stragglers = diagnosis["stragglers"] if diagnosis else []
        straggler = stragglers[0]["rank"] if stragglers else -1
        lead_s = float(summary.lead_s.max()) if summary.has_marks else None
        self._jobs.set(tags, 1, summary.step_s, lead_s, straggler, warnings)


def _label(is_true: bool) -> str:
    return "true" if is_true else "false"
