"""What the coordinator does, with no Ray in it. Time is passed in."""

from raypower.cluster.attempt import Attempt
from raypower.cluster.job import Job
from raypower.cluster.messages import Heartbeat, JobSpec, Outcome, Reply
from raypower.control.ledger import Ledger, Seat

_ENDED_JOBS_KEPT = 50


class Arbiter:
    """Answers each heartbeat with a grant. It learns all that it needs from its callers."""

    def __init__(self, epoch: int) -> None:
        self._ledger = Ledger(epoch)
        self._jobs: dict[str, Job] = {}

    def jobs(self) -> list[Job]:
        """Running and recent jobs, oldest first."""
        return sorted(self._jobs.values(), key=lambda job: job.spec.started_s)

    def announce(self, spec: JobSpec, outcome: Outcome | None, now_s: float) -> list[str]:
        """Take a driver's word that its job runs, or has ended. Returns the job's warnings."""
        job = self._job(spec, now_s)
        job.hear_driver(outcome, now_s)
        return job.warnings()

    def heartbeat(self, heartbeat: Heartbeat, now_s: float) -> Reply:
        high_w = {
            Seat(device.hold.owner, name): device.hold.high_w
            for name, device in heartbeat.devices.items()
            if device.hold
        }
        if not self._ledger.hear(heartbeat.node, heartbeat.number, heartbeat.acknowledged, high_w):
            return Reply(grant=self._ledger.latest(heartbeat.node), verdicts={})
        ranks: dict[Attempt, list[int]] = {}
        for batch in heartbeat.batches:
            attempt = self._job(batch.worker.job, now_s).hear_worker(heartbeat, batch, now_s)
            ranks.setdefault(attempt, []).append(batch.worker.rank)
        wanted_w: dict[Seat, float] = {}
        for attempt, indices in ranks.items():
            wanted_w |= attempt.wanted_w(indices)
        return Reply(
            grant=self._ledger.grant(heartbeat.node, wanted_w),
            verdicts={attempt.id: attempt.verdict for attempt in ranks if attempt.verdict},
        )

    def _job(self, spec: JobSpec, now_s: float) -> Job:
        if spec.id not in self._jobs:
            ended = [job for job in self.jobs() if job.outcome(now_s)]
            for old in ended[:-_ENDED_JOBS_KEPT]:
                for attempt in self._jobs.pop(old.spec.id).attempts.values():
                    attempt.end()
            self._jobs[spec.id] = Job(spec, self._ledger, now_s)
        return self._jobs[spec.id]
