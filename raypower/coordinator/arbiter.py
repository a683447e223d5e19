"""What the coordinator does, with no Ray in it. Time is passed in."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from raypower.budget.ledger import Ledger
from raypower.config import ClusterConfig, ConfigError
from raypower.coordinator import change_log, gpu_names, membership
from raypower.coordinator.administration import Administration
from raypower.coordinator.membership import Census
from raypower.coordinator.nodes import SILENCE_S, Site
from raypower.coordinator.store import Member, Saved, Store
from raypower.coordinator.tenants.training.job import DRIVER_SILENCE_S, Job
from raypower.protocol.grants import HEARTBEAT_S, Seat
from raypower.protocol.ids import SIMULATED, loan_id
from raypower.protocol.messages import Changes, Heartbeat, JobSpec, Reply

_ENDED_JOBS_KEPT = 50
_CHANGED_JOBS_KEPT = 200
_WARM_STARTS_KEPT = 16
_PAST_REGIMES_KEPT = 64
_FORGET_AFTER_S = ClusterConfig().forget_after_s
# An agent that has missed two heartbeats may be dead, and its keeper with it.
_OVERDUE_S = 2.5 * HEARTBEAT_S


class Arbiter:
    """Answers each heartbeat with a grant. It learns from its callers all that it has not saved."""

    def __init__(self, store: Store, least_epoch: int, now_s: float) -> None:
        self._store = store
        self.began_s = self._changed_s = self._ticked_s = self._catching_up_s = now_s
        self.trouble: str | None = None
        self.unreadable: str | None = None
        try:
            self.saved = store.load()
            config = ClusterConfig(**self.saved.cluster)
        except ConfigError as error:
            self.saved, self.unreadable, config = Saved(), str(error), ClusterConfig()
        # With nothing saved, only a job's driver knows what was done to the job.
        self._drivers_awaited_s = -math.inf if self.saved.epoch else now_s + DRIVER_SILENCE_S
        self.epoch = max(least_epoch, self.saved.epoch + 1)
        self.ledger = Ledger(self.epoch, self.saved.budget_id)
        self.sites: dict[str, Site] = {}
        self.administration: Administration | None = None
        # Nodes whose keepers held a job's GPUs when they were last heard.
        self.watched = dict(self.saved.watched)
        # Whether the disk still has budgets that have ended.
        self._has_stale_file = False
        self.census: Census | None = None
        self._jobs: dict[str, Job] = {}
        self._warm_starts = dict(self.saved.warm_starts)
        self._missed_s: dict[str, float] = {}
        self._try_to_save()
        self._administer(config)
        change_log.note(
            "a coordinator started", self.unreadable or "it was called for, or restarted"
        )
        change_log.note_limits(ClusterConfig(), config, "it was saved")

    def jobs(self) -> list[Job]:
        """Running and window jobs, oldest first."""
        return sorted(self._jobs.values(), key=lambda job: job.spec.started_s)

    def job(self, spec: JobSpec, now_s: float) -> Job:
        if spec.id not in self._jobs:
            ended = [job for job in self._jobs.values() if job.outcome(now_s)]
            for old in sorted(ended, key=lambda job: job.driver_heard_s)[:-_ENDED_JOBS_KEPT]:
                self._jobs.pop(old.spec.id).end_attempt(now_s)
            changes = self.saved.jobs.get(spec.id) or Changes()
            self._jobs[spec.id] = Job(spec, changes, self.ledger, self._warm_starts, now_s)
        return self._jobs[spec.id]

    def heartbeat(self, heartbeat: Heartbeat, now_s: float) -> Reply:
        node = heartbeat.node
        site = self.sites.get(node) or self.sites.setdefault(node, Site(node))
        reply, wanted_w = Reply(), dict[Seat, float]()
        if heartbeat.number <= site.number:
            reply.stay = True
            return reply
        site.boot = site.boot or heartbeat.boot or heartbeat.host
        gpu_names.qualify(heartbeat, site.boot)
        self._hear(site, heartbeat, now_s)
        for group in heartbeat.groups:
            job = self.job(group.job, now_s)
            if job.has_driver or now_s >= self._drivers_awaited_s:
                reply.assignments[group.attempt], own_w = job.hear_crew(site, group, now_s)
                wanted_w |= own_w
        tree = self.administration
        if governed := tree and tree.governs(node):
            assert tree
            wanted_w |= tree.wanted_w(site)
            reply.inventory = tree.config.simulated_gpus if node.endswith(SIMULATED) else 0
            reply.adopt = tree.to_adopt(site)
        site.was_asked = bool(governed)
        if heartbeat.report:
            # An unread device counts at its highest cap, so a raise would pass for a cut.
            wanted_w = {seat: w for seat, w in wanted_w.items() if not site.is_unread(seat.device)}
            # Caps outlast their jobs only on a member, which `down` can name if it leaves.
            reply.grant = self.ledger.grant(node, wanted_w, node in self.saved.members)
        elif heartbeat.keeper_error:
            reply.grant = self.ledger.latest(node)
        reply.ended_budget_ids = self._ended_regimes
        reply.ask_keeper = node in self.watched
        reply.stay = reply.ask_keeper or bool(tree and governed and tree.needs_agent(node))
        gpu_names.unqualify(reply)
        return reply

    def take_census(self, census: Census) -> None:
        self.census = census

    def tick(self, now_s: float) -> list[str]:
        """Called about once a second. Returns the nodes whose agents must be started or woken."""
        self._ticked_s = now_s
        for job in self._jobs.values():
            job.tend(now_s)
        for old in list(self._warm_starts)[:-_WARM_STARTS_KEPT]:
            del self._warm_starts[old]
        if self._up_to_date() != self.saved or not self._store.is_current:
            self._try_to_save()
        if self.census is None:
            return []
        live = self._governed_nodes()
        self._enrol(live, self.census)
        self._retire(self.census, now_s)
        needed = [node for node in self.unwatched(now_s) if membership.is_in_ray(node, self.census)]
        if tree := self.administration:
            if now_s - self._catching_up_s > SILENCE_S or self._has_caught_up(tree):
                tree.share_out(self.jobs(), live, now_s)
            needed += tree.to_summon(live, now_s)
        return list(dict.fromkeys(needed))

    def awaited(self) -> list[str]:
        """The nodes that should be members, and have not yet listed their GPUs."""
        return [node for node in self._governed_nodes() if node not in self.saved.members]

    @property
    def unsaved_risk(self) -> str | None:
        """What would go wrong if this coordinator ended before it could save."""
        if self._has_stale_file:
            return "the next one would take the ended budgets up again"
        if self.trouble and self.saved.departed:
            return "the next one would not know of the hosts that are still to be restored"
        return None

    def give_up_watching(self, nodes: Collection[str]) -> None:
        """They have left Ray. Their keepers have most likely restored them, but nobody saw it."""
        if left := [self.watched.pop(node) for node in nodes if node in self.watched]:
            self.insist(departed=membership.still_departed(self.saved.departed + left, ()))

    def unwatched(self, now_s: float) -> list[str]:
        """The nodes that hold a job's caps, and may have no keeper left to restore them."""
        heard_s = {node: self.sites[node].heard_s for node in self.watched if node in self.sites}
        return sorted(
            node
            for node in self.watched
            if now_s - max(heard_s.get(node, -math.inf), self.began_s) > _OVERDUE_S
        )

    def save(self, **fields: Any) -> None:
        """Nothing changes unless it is durable. Raises `ConfigError` with why it is not."""
        if self.unreadable:
            raise ConfigError(self.unreadable)
        saved = replace(self._up_to_date(), **fields)
        try:
            self._store.save(saved)
        except OSError as error:
            raise ConfigError(f"nothing changed, as it could not be saved: {error}") from None
        self.saved = saved
        self.trouble = None
        self._has_stale_file = False

    def insist(self, **fields: Any) -> None:
        """For what must hold even if it cannot be saved now. Each tick then tries again."""
        if not self._try_to_save(**fields):
            self.saved = replace(self.saved, **fields)

    def change_job(
        self, job: Job, changes: Changes, cause: str, now_s: float, insist: bool = False
    ) -> None:
        """The changes to running jobs are all kept. Of the others, only the latest are."""
        others = [key for key in self.saved.jobs if key != job.spec.id]
        running = {
            key for key in others if key in self._jobs and not self._jobs[key].driver.outcome
        }
        kept = running | set([key for key in others if key not in running][-_CHANGED_JOBS_KEPT:])
        jobs = {key: self.saved.jobs[key] for key in others if key in kept}
        (self.insist if insist else self.save)(jobs=jobs | {job.spec.id: changes})
        job.change(changes, cause, now_s)

    def set_regime(self, budget_id: str, config: ClusterConfig, cause: str, **fields: Any) -> None:
        """Start or change the administrator's budgets. `fields` are saved along with them."""
        self.save(budget_id=budget_id, past_budget_ids=self._regimes_before(budget_id), **fields)
        self._follow_regime(config, cause)

    def end_regime(self, cause: str) -> None:
        """End the administrator's budgets, also with a full disk.

        Each member counts as departed until it is known to have been restored.
        """
        state_dir = self.saved.cluster.get("state_dir")
        self.insist(
            budget_id=None,
            past_budget_ids=self._regimes_before(None),
            cluster={"state_dir": state_dir} if state_dir else {},
            members={},
            departed=membership.still_departed(self._departed_with(self.saved.members), ()),
        )
        if self.trouble:
            # From the old file, the next coordinator would take the budgets up again.
            self._has_stale_file = True
            with suppress(OSError):
                self._store.erase()
                self._has_stale_file = False
            # Erasing it may have made the room.
            self._try_to_save()
        self._follow_regime(ClusterConfig(), cause)

    @property
    def _ended_regimes(self) -> list[str]:
        """While budgets are up, they take over what earlier ones held."""
        return [] if self.saved.budget_id else self.saved.past_budget_ids

    def _regimes_before(self, budget_id: str | None) -> list[str]:
        current = self.saved.budget_id
        replaced = [current] if current and current != budget_id else []
        return (self.saved.past_budget_ids + replaced)[-_PAST_REGIMES_KEPT:]

    def _follow_regime(self, config: ClusterConfig, cause: str) -> None:
        before = self.administration.config if self.administration else ClusterConfig()
        change_log.note_limits(before, config, cause)
        self._changed_s = self._ticked_s + 1e-3
        if self.saved.budget_id != self.ledger.budget_id:
            what = "are set afresh" if self.saved.budget_id else "have ended"
            change_log.note(f"the administrator's budgets {what}", cause)
            self.ledger.change_budget_id(self.saved.budget_id)
            self._catching_up_s = self._ticked_s
            for site in self.sites.values():
                site.forget_refusals()
                if site.budget_id in self._ended_regimes:
                    site.leave_budgets()
        self._administer(config)

    def _hear(self, site: Site, heartbeat: Heartbeat, now_s: float) -> None:
        site.hear(heartbeat, now_s)
        if site.budget_id in self._ended_regimes:
            site.leave_budgets()
        if report := heartbeat.report:
            standings = site.standings(self.ledger.budget_id)
            self.ledger.on_report(site.key, heartbeat.number, report.acknowledged, standings)
            self.watched.pop(site.key, None)
            if held_w := site.held_for_jobs():
                gpus_w = {name: w for name, w in held_w.items() if name != loan_id(site.key)}
                self.watched[site.key] = Member(
                    host=site.host, group=None, most_w=gpus_w, node=site.key
                )

    def _administer(self, config: ClusterConfig) -> None:
        if self.administration:
            self.administration.close()
            # These were counted on the saved state's word alone.
            for node in self.administration.members.keys() - self.saved.members.keys():
                if node not in self.sites:
                    self.ledger.forget(node)
        self.administration = None
        if self.saved.budget_id:
            self.administration = Administration(
                config, self.saved.members, self.sites, self.ledger, self._changed_s
            )

    def _governed_nodes(self) -> list[str]:
        """The live nodes that the administrator's budgets are for."""
        if self.administration is None or self.census is None:
            return []
        suffix = SIMULATED if self.administration.config.devices == "simulated" else ""
        return [
            node + suffix
            for node, (_, has_gpus) in self.census.items()
            if has_gpus or suffix or node in self.saved.members
        ]

    def _enrol(self, live: list[str], census: Census) -> None:
        """A node is counted only once that is saved, so that the next coordinator counts it too."""
        if self.administration is None:
            return
        before = self.saved.members
        label = self.administration.config.group_label
        listed = [s for node in live if (s := self.sites.get(node)) and s.is_listed]
        now = {s.key: membership.as_member(s, before.get(s.key), census, label) for s in listed}
        changed = {node: member for node, member in now.items() if member != before.get(node)}
        if changed and self._save_members(before | changed):
            for node, member in changed.items():
                change_log.note(
                    f"node {node[:8]} ({member.host}) counts with {len(member.most_w)} GPUs, "
                    f"in group {member.group or 'none'}",
                    "its report changed" if node in before else "it listed its GPUs",
                )

    def _has_caught_up(self, tree: Administration) -> bool:
        """Until every node and job has answered, the watts would be shared out wrongly."""
        steered = {job.steering.owner for job in self._jobs.values() if job.steering}
        holds = (d.hold for site in self.sites.values() for d in site.devices.values() if d.hold)
        if self.awaited() or any("#" in h.owner and h.owner not in steered for h in holds):
            return False
        return all(
            (site := self.sites.get(node))
            and site.is_listed
            and site.budget_id == self.ledger.budget_id
            and self.ledger.is_fenced(node)
            for node in tree.members
        )

    def _retire(self, census: Census, now_s: float) -> None:
        """A dead node keeps its GPUs until another node reports them, or for `forget_after_s`."""
        members = self.saved.members
        known = {*self.sites, *members, *self.watched}
        missing = [node for node in known if not membership.is_in_ray(node, census)]
        self._missed_s = {node: self._missed_s.get(node, now_s) for node in sorted(missing)}
        if not missing:
            return
        tree = self.administration
        after_s = tree.config.forget_after_s if tree else _FORGET_AFTER_S
        gpus = {node: membership.gpus_of(node, self.ledger, members) for node in missing}
        passed = membership.successions(gpus, self._missed_s, self.sites, members)
        gone = {
            node: f"Ray has had it for dead for {after_s:g} s"
            for node, since_s in self._missed_s.items()
            if now_s - since_s >= after_s
        }
        replaced = [node for node, names in passed.items() if names == gpus[node]]
        gone |= dict.fromkeys(replaced, "another node now reports its GPUs")
        staying = {
            node: member.without(passed[node]) if node in passed else member
            for node, member in members.items()
            if node not in gone
        }
        if staying != members and not self._save_members(staying):
            return
        for node, names in passed.items():
            self.ledger.forget_devices(node, names)
            if site := self.sites.get(node):
                site.devices = {n: d for n, d in site.devices.items() if n not in names}
        for job in self._jobs.values() if gone else ():
            if job.steering and any(gpu.node in gone for gpu in job.steering.gpus):
                job.end_attempt(now_s)
        self.give_up_watching([node for node in gone if node not in replaced])
        for node, cause in gone.items():
            site = self.sites.pop(node, None)
            host = members[node].host if node in members else site and site.host
            change_log.note(f"node {node[:8]} ({host or 'unknown'}) no longer counts", cause)
            self.ledger.forget(node)
            self.watched.pop(node, None)

    def _save_members(self, members: dict[str, Member]) -> bool:
        assert self.administration
        leaving = [node for node in self.saved.members if node not in members]
        reached = [(member.host, member.most_w) for member in members.values()]
        departed = membership.still_departed(self._departed_with(leaving), reached)
        if is_saved := self._try_to_save(members=members, departed=departed):
            self._administer(self.administration.config)
        return is_saved

    def _departed_with(self, leaving: Collection[str]) -> list[Member]:
        """Only a node that is known to have had every cap as found is left out."""
        return self.saved.departed + [
            replace(self.saved.members[node], node=node)
            for node in leaving
            if not (site := self.sites.get(node))
            or not (site.is_listed and site.is_as_found and self.ledger.is_settled(node))
        ]

    def _up_to_date(self) -> Saved:
        return replace(
            self.saved,
            epoch=self.ledger.epoch,
            warm_starts=dict(self._warm_starts),
            watched=dict(self.watched),
        )

    def _try_to_save(self, **fields: Any) -> bool:
        with suppress(ConfigError):
            self.trouble = self.unreadable or "the coordinator cannot write its state folder"
            self.save(**fields)
        return self.trouble is None
