"""What the coordinator does, with no Ray in it. Time is passed in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from raypower.cluster.administration import Administration
from raypower.cluster.job import Job
from raypower.cluster.messages import SIMULATED, Heartbeat, JobSpec, Reply
from raypower.cluster.saved import Changes, Enrolment, Saved, Store
from raypower.cluster.sites import SILENCE_S, Site
from raypower.config import ClusterConfig, ConfigError
from raypower.control.ledger import Ledger, Seat

_ENDED_JOBS_KEPT = 50
_LESSONS_KEPT = 16
_DEPARTED_KEPT = 256
_FORGET_AFTER_S = ClusterConfig().forget_after_s

# For each live Ray node: its labels, and whether it has GPUs.
Census = Mapping[str, tuple[Mapping[str, str], bool]]


class Arbiter:
    """Answers each heartbeat with a grant. It learns from its callers all that it has not saved."""

    def __init__(self, store: Store, least_epoch: int, now_s: float) -> None:
        self._store = store
        self._began_s = self._changed_s = self._ticked_s = now_s
        self.trouble: str | None = None
        self.unreadable: str | None = None
        try:
            self.saved = store.load()
            config = ClusterConfig(**self.saved.cluster)
        except ConfigError as error:
            self.saved, self.unreadable, config = Saved(), str(error), ClusterConfig()
        self.epoch = max(least_epoch, self.saved.epoch + 1)
        self._try_to_save(epoch=self.epoch)
        self.ledger = Ledger(self.epoch, self.saved.regime)
        self.sites: dict[str, Site] = {}
        self.administration: Administration | None = None
        # Nodes that should be members, and have not yet listed their GPUs.
        self.awaited: list[str] = []
        self._jobs: dict[str, Job] = {}
        self._learned = dict(self.saved.learned)
        self._census: Census | None = None
        self._missed_s: dict[str, float] = {}
        self._administer(config)

    def jobs(self) -> list[Job]:
        """Running and recent jobs, oldest first."""
        return sorted(self._jobs.values(), key=lambda job: job.spec.started_s)

    def heartbeat(self, heartbeat: Heartbeat, now_s: float) -> Reply:
        node = heartbeat.node
        site = self.sites.get(node) or self.sites.setdefault(node, Site(node))
        reply, wanted_w = Reply(), dict[Seat, float]()
        if heartbeat.number <= site.number:
            return reply
        site.hear(heartbeat, now_s)
        if heartbeat.report:
            standings = site.standings(self.ledger.regime)
            self.ledger.hear(node, heartbeat.number, heartbeat.report.acknowledged, standings)
        for crew in heartbeat.crews:
            job = self.job(crew.job, now_s)
            reply.orders[crew.attempt], own_w = job.hear_crew(site, heartbeat, crew, now_s)
            wanted_w |= own_w
        tree = self.administration
        if governed := tree and tree.governs(node):
            assert tree
            wanted_w |= tree.wanted_w(site)
            reply.inventory = tree.config.simulated_gpus if node.endswith(SIMULATED) else 0
            reply.adopt = tree.to_adopt(site)
        site.was_asked = bool(governed)
        if heartbeat.report:
            reply.grant = self.ledger.grant(node, wanted_w, bool(governed))
        elif heartbeat.keeper_error:
            reply.grant = self.ledger.latest(node)
        reply.stay = bool(tree and governed and tree.needs_agent(node))
        return reply

    def take_census(self, census: Census) -> None:
        self._census = census

    def tick(self, now_s: float) -> list[str]:
        """Called about once a second. Returns the nodes whose agents must be started or woken."""
        self._ticked_s = now_s
        for job in self._jobs.values():
            job.tend(now_s)
        for old in list(self._learned)[:-_LESSONS_KEPT]:
            del self._learned[old]
        if self._learned != self.saved.learned:
            self._try_to_save(learned=dict(self._learned))
        self._forget_the_gone(now_s)
        tree = self.administration
        if tree is None or self._census is None:
            return []
        suffix = SIMULATED if tree.config.devices == "simulated" else ""
        live = [node + suffix for node, (_, gpus) in self._census.items() if gpus or suffix]
        live += [
            n for n in tree.members if n not in live and n.removesuffix(suffix) in self._census
        ]
        tree = self._enrol(tree, live)
        if now_s - self._began_s > SILENCE_S or self._has_caught_up(tree):
            tree.share_out(self.jobs(), live, now_s)
        return tree.to_summon(live, now_s)

    def save(self, **fields: Any) -> None:
        """Nothing changes unless it is durable. Raises `ConfigError` with why it is not."""
        if self.unreadable:
            raise ConfigError(self.unreadable)
        saved = replace(self.saved, **fields)
        try:
            self._store.save(saved)
        except OSError as error:
            raise ConfigError(f"nothing changed, as it could not be saved: {error}") from None
        self.saved, self.trouble = saved, None

    def set_regime(
        self, regime: str | None, config: ClusterConfig, settings: dict[str, Any]
    ) -> None:
        """Start, change or end the administrator's budgets."""
        kept = (
            self.administration and regime and config.devices == self.administration.config.devices
        )
        members, departed = (self.saved.members, self.saved.departed) if kept else ({}, [])
        self.save(regime=regime, cluster=settings, members=members, departed=departed)
        self._changed_s = self._ticked_s + 1e-3
        if regime != self.ledger.regime:
            self.ledger.regime = regime
            for site in self.sites.values():
                site.refused = {}
        self._administer(config)

    def _administer(self, config: ClusterConfig) -> None:
        before, self.administration, self.awaited = self.administration, None, []
        if before:
            before.close()
        if self.saved.regime:
            self.administration = Administration(
                config, self.saved.members, self.sites, self.ledger, self._changed_s
            )

    def _enrol(self, tree: Administration, live: list[str]) -> Administration:
        """A node is counted only once that is saved, so that the next coordinator counts it too."""
        members = dict(tree.members)
        for node in live:
            if (site := self.sites.get(node)) and site.is_listed and self._census:
                labels = self._census[node.removesuffix(SIMULATED)][0]
                known_w = members[node].most_w if node in members else {}
                most_w = {
                    name: (site.devices[name].range_w or (0, 0))[1] for name in site.gpu_ids()
                }
                group = labels.get(tree.config.group_label) or site.group
                members[node] = Enrolment(host=site.host, group=group, most_w=known_w | most_w)
        if members != tree.members and self._save_members(members):
            self._administer(tree.config)
        assert self.administration
        self.awaited = [node for node in live if node not in self.administration.members]
        return self.administration

    def _has_caught_up(self, tree: Administration) -> bool:
        """Until every node and job is back, a new coordinator would share the watts out wrongly."""
        steered = {job.steering.owner for job in self._jobs.values() if job.steering}
        holds = (d.hold for site in self.sites.values() for d in site.devices.values() if d.hold)
        return all(hold.owner in steered or "#" not in hold.owner for hold in holds) and all(
            node in self.sites and self.sites[node].is_listed and self.ledger.is_fenced(node)
            for node in tree.members
        )

    def _forget_the_gone(self, now_s: float) -> None:
        if self._census is None:
            return
        tree = self.administration
        after_s = tree.config.forget_after_s if tree else _FORGET_AFTER_S
        known = {*self.sites, *self.saved.members}
        missing = [node for node in known if node.removesuffix(SIMULATED) not in self._census]
        self._missed_s = {node: self._missed_s.get(node, now_s) for node in missing}
        gone = {node for node, since_s in self._missed_s.items() if now_s - since_s >= after_s}
        if not gone:
            return
        if tree:
            if not self._save_members({n: m for n, m in tree.members.items() if n not in gone}):
                return
            self._administer(tree.config)
        for job in self._jobs.values():
            if job.steering and any(gpu.node in gone for gpu in job.steering.gpus):
                job.end_attempt(now_s)
        for node in gone:
            self.sites.pop(node, None)
            self.ledger.forget(node)

    def _save_members(self, members: dict[str, Enrolment]) -> bool:
        departed = self.saved.departed + [
            member
            for node, member in self.saved.members.items()
            if node not in members and (node not in self.sites or self.sites[node].has_lowered_caps)
        ]
        present = {name for member in members.values() for name in member.most_w}
        departed = [member for member in departed if not present.issuperset(member.most_w)]
        return self._try_to_save(members=members, departed=departed[-_DEPARTED_KEPT:])

    def _try_to_save(self, **fields: Any) -> bool:
        with suppress(ConfigError):
            self.trouble = self.unreadable or "the coordinator cannot write its state folder"
            self.save(**fields)
        return self.trouble is None

    def job(self, spec: JobSpec, now_s: float) -> Job:
        if spec.id not in self._jobs:
            ended = [job for job in self.jobs() if job.outcome(now_s)]
            for old in ended[:-_ENDED_JOBS_KEPT]:
                self._jobs.pop(old.spec.id).end_attempt(now_s)
            changes = self.saved.jobs.get(spec.id) or Changes()
            self._jobs[spec.id] = Job(spec, changes, self.ledger, self._learned, now_s)
        return self._jobs[spec.id]
