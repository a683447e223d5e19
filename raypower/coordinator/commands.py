"""Live control: what a client may ask of the coordinator. A change is saved before it is made."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raypower.config import ClusterConfig, ConfigError, LevelConfig, given, with_changes
from raypower.control import Gpu
from raypower.control.bounds import Bounds
from raypower.coordinator import change_log, membership, store
from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.levels import levels_of, with_limit
from raypower.coordinator.tenants.training.job import Job
from raypower.protocol import commands
from raypower.protocol.ids import LevelName

Answer = dict[str, Any]


class Commands:
    """Each raises `ConfigError` with the reason for a refusal, and then has changed nothing."""

    def __init__(self, arbiter: Arbiter, now_s: float) -> None:
        self._arbiter = arbiter
        self._now_s = now_s

    def run(self, command: commands.Command) -> Answer:
        match command:
            case commands.Up(settings, keep):
                return self.up(settings, keep)
            case commands.SetBudget(level, watts, wall):
                return self.budget(level, watts, wall)
            case commands.SetMode(job, mode):
                return self.mode(job, mode)
            case commands.Pause(job):
                return self.pause(job)
            case commands.Resume(job):
                return self.resume(job)
            case commands.Restore(force):
                return self.restore(force)
            case commands.Restored(hosts, forget):
                return self.restored(hosts, forget)
        raise TypeError(f"{command} is for the actor to answer")

    def up(self, settings: Mapping[str, Any] | None, keep: bool = False) -> Answer:
        """With `keep`, nodes that `restore` took out stay out. With no settings, the last stay."""
        arbiter = self._arbiter
        budget_id = arbiter.saved.budget_id
        if settings is None:
            if not budget_id:
                return {"unsaved": not keep}
            settings = arbiter.saved.cluster
        config = ClusterConfig(**settings)
        notes = []
        self._check_replaces(config)
        inherited: dict[str, Any] = {}
        kept = store.read(Path(config.state_dir)) if config.state_dir and not budget_id else None
        # A new head node, with the old one's volume.
        if kept and kept.epoch and arbiter.saved.cluster.get("state_dir") != config.state_dir:
            departed = [*arbiter.saved.departed, *kept.departed, *kept.members.values()]
            inherited["departed"] = membership.still_departed(departed, ())
        # Budgets set since the last `up` hold.
        resumed = ClusterConfig(**kept.cluster) if kept and kept.budget_id else config
        if resumed != config:
            config = resumed
            notes.append(
                f"the budgets saved in {config.state_dir} hold, and not the file's; "
                "run `raypower up` again to replace them"
            )
        self._check_possible(config)
        lifted = self._lifted_by(config)
        if lifted:
            notes.append(f"the config has no limit for {', '.join(lifted)}, so that is lifted")
        tree = arbiter.administration
        if tree:
            inherited["members"] = tree.members if tree.config.devices == config.devices else {}
        budget_id = budget_id if keep and budget_id else secrets.token_hex(8)
        arbiter.set_budgets(
            budget_id, config, "the command `up`", cluster=given(config), **inherited
        )
        return {"notes": notes}

    def budget(self, level: str, watts: object, wall: bool = False) -> Answer:
        kind, name = LevelName.parse(level)
        limit = given(
            LevelConfig(**{} if watts is None else {"wall_w" if wall else "budget_w": watts})
        )
        if kind == "job":
            if wall:
                raise ConfigError("a job's budget is in GPU watts, not wall watts")
            return self._change("budget", name, {"budget_w": limit.get("budget_w")})
        tree = self._arbiter.administration
        budget_id = self._arbiter.saved.budget_id
        if tree is None or budget_id is None:
            raise ConfigError("the cluster has no administrator's budgets; run `raypower up` first")
        config = with_limit(tree.config, tree.members, level, limit)
        self._check_possible(config)
        self._arbiter.set_budgets(budget_id, config, "the command `budget`", cluster=given(config))
        return {}

    def mode(self, job: str, mode: str) -> Answer:
        return self._change("mode", job, {"mode": mode}, paused=False)

    def pause(self, job: str) -> Answer:
        return self._change("pause", job, {}, paused=True)

    def resume(self, job: str) -> Answer:
        return self._change("resume", job, {}, paused=False)

    def restore(self, force: bool) -> Answer:
        """End every budget, and leave the running jobs observing. The nodes are restored next."""
        arbiter = self._arbiter
        excesses = [] if force else self._excesses()
        if excesses:
            raise ConfigError(
                f"with the caps as found, {'; '.join(excesses)}. Add --force to do it"
            )
        # With no budgets to judge by, it is for each keeper to ask for `force`.
        force = force or arbiter.administration is not None
        cause = "the command `restore` or `down`"
        had_budgets = arbiter.saved.budget_id is not None
        if had_budgets:
            arbiter.end_budgets(cause)
        for job in arbiter.jobs():
            if not job.driver.outcome:
                changes = job.changes.followed_by({"mode": "observe"}, paused=False)
                arbiter.change_job(job, changes, cause, self._now_s, insist=True)
        self._note_departures()
        return {"force": force, "departed": self._departed(), "ended_budgets": had_budgets}

    def restored(self, hosts: Sequence[tuple[str, Sequence[str]]], forget: bool = False) -> Answer:
        """Take the name and GPUs of each restored host. `forget` gives up on the rest."""
        self._note_departures()
        departed = membership.still_departed(self._arbiter.saved.departed, hosts)
        for member in departed if forget else ():
            change_log.note(f"{member.host} is forgotten", "the option --forget-departed")
        self._arbiter.disk.insist(departed=[] if forget else departed)
        risk = self._arbiter.disk.unsaved_risk
        if risk:
            error = (
                f"it cannot save its state, and stays up, as {risk}. Mend its disk, and try again"
            )
            coordinator = {"host": "the coordinator", "errors": [error]}
            return {"departed": [*self._departed(), coordinator], "stays": True}
        return {"departed": self._departed()}

    def _note_departures(self) -> None:
        census = self._arbiter.census or {}
        watched = self._arbiter.disk.watched
        self._arbiter.give_up_watching([n for n in watched if not membership.is_in_ray(n, census)])

    def _departed(self) -> list[Answer]:
        """Those that are still in Ray are restored with the rest, and speak for themselves."""
        census = self._arbiter.census or {}
        return [
            {
                "host": member.host,
                "errors": [
                    f"it left Ray while its keeper held caps ({', '.join(member.most_w)}). "
                    "If it still runs, run `raypower restore --force` there. Once that is done, "
                    "or if the host is gone, add --forget-departed"
                ],
            }
            for member in self._arbiter.saved.departed
            if not membership.is_in_ray(member.node, census)
        ]

    def _running(self, name: str) -> Job:
        running = [job for job in self._arbiter.jobs() if not job.outcome(self._now_s)]
        found = [job for job in running if name in (job.id, job.spec.name)]
        if len(found) == 1:
            return found[0]
        listed = ", ".join(f"{job.spec.name} ({job.id})" for job in found or running)
        if found:
            raise ConfigError(f"{len(found)} running jobs are named {name!r}; give an id: {listed}")
        raise ConfigError(f"no running job is named {name!r}; there are: {listed or 'none'}")

    def _change(
        self, verb: str, name: str, settings: dict[str, Any], paused: bool | None = None
    ) -> Answer:
        job = self._running(name)
        if job.unusable:
            raise ConfigError(job.unusable)
        config = with_changes(job.config, **settings)
        gpus = _gpus_of(job)
        if config.mode != "observe" and gpus:
            # It raises if these GPUs cannot meet the new settings.
            Bounds(config, gpus)
        # A job that was refused control may try again, in a new turn.
        verdict = job.attempt.verdict if job.attempt else None
        is_off = job.config.mode == "observe" or bool(verdict and not verdict.controlled)
        changes = job.changes.followed_by(
            {key: getattr(config, key) for key in settings},
            paused=job.changes.paused if paused is None else paused,
            asks_afresh="mode" in settings and config.mode != "observe" and is_off,
        )
        self._arbiter.change_job(job, changes, f"the command `{verb}`", self._now_s)
        return {"job": job.id}

    def _check_replaces(self, config: ClusterConfig) -> None:
        """Some configs would end every budget that is up, which is for `down` to do."""
        tree = self._arbiter.administration
        if tree is None or not change_log.limits_of(tree.config):
            return
        remedy = "To end the budgets that are up, run `raypower down`"
        if not change_log.limits_of(config):
            raise ConfigError(
                "the config sets no limit (it may be empty, or all comments), "
                f"so nothing changed. {remedy}"
            )
        if config.devices != tree.config.devices:
            raise ConfigError(
                f"the config has devices={config.devices}, and the budgets that are up have "
                f"devices={tree.config.devices}, so nothing changed. {remedy}"
            )

    def _lifted_by(self, config: ClusterConfig) -> list[str]:
        tree = self._arbiter.administration
        before = change_log.limits_of(tree.config) if tree else {}
        return [level for level in before if level not in change_log.limits_of(config)]

    def _check_possible(self, config: ClusterConfig) -> None:
        arbiter = self._arbiter
        tree = self._arbiter.administration
        if tree is None:
            return
        floors_w = {
            name: device.hold.floor_w if device.hold else device.range_w[0]
            for node in arbiter.nodes.values()
            for name, device in node.devices.items()
            if device.range_w
        }
        before_w = {level.key: level.limit_w for level in tree.levels}
        for level in levels_of(config, tree.members):
            least_w = sum(floors_w.get(name, 0.0) for name in level.devices)
            is_new = level.limit_w != before_w.get(level.key)
            if is_new and level.limit_w is not None and level.limit_w < least_w:
                overhead = (
                    f", with {level.overhead_w:g} W more at the wall" if level.overhead_w else ""
                )
                raise ConfigError(
                    f"{level.limit_w:g} W for the GPUs of {level.key} is below the "
                    f"{least_w:g} W that "
                    f"its {len(level.devices)} GPUs need at their floors{overhead}; raise it"
                )

    def _excesses(self) -> list[str]:
        tree = self._arbiter.administration
        if tree is None:
            return []
        found_w = {name: w for member in tree.members.values() for name, w in member.most_w.items()}
        for node in self._arbiter.nodes.values():
            for name, device in node.devices.items():
                kept = device.hold.found_w if device.hold and not device.hold.lost else device.cap_w
                found_w[name] = kept or found_w.get(name, 0.0)
        over_w = {
            level.key: sum(found_w[name] for name in level.devices) - level.limit_w
            for level in tree.levels
            if level.limit_w is not None
        }
        worst = sorted(over_w.items(), key=lambda pair: -pair[1])[:5]
        return [f"{key} will exceed its budget by {w:.0f} W" for key, w in worst if w > 0]


def _gpus_of(job: Job) -> list[Gpu]:
    """As they are held, or else as they would be."""
    if job.steering or not job.attempt:
        return list(job.steering.gpus) if job.steering else []
    return [
        Gpu(id=str(rank), node=job.attempt.ranks[rank].node.key, min_w=low, max_w=high, cap_w=high)
        for rank, device in job.attempt.devices.items()
        if device.range_w
        for low, high in [device.range_w]
    ]
