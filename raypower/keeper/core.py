"""The keeper's rules, apart from its process and its socket."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from raypower.control.ledger import CLUSTER, Grant, Seat
from raypower.devices import cpu
from raypower.devices.interface import DeviceError, Host
from raypower.keeper.holds import Holds
from raypower.keeper.journal import Entry, Session, Store
from raypower.keeper.loan import Loan
from raypower.keeper.messages import Claim, DeviceReport, Hold, Report, Request, loan_id
from raypower.keeper.process import Peer, Process, is_inhabited
from raypower.keeper.rules import Rules
from raypower.keeper.sensors import Sensors

_REMEMBERED = 256


class Keeper:
    """Writes caps, and takes them back.

    - It writes only claimed devices, each for one owner, between its floor and its ceiling.
    - The cap found, and each grant, are journalled before the write that they lead to.
    - When a device's worker exits, it restores the cap found, and retries until that works.
      Under an administrator's budget, the device passes to the cluster instead.
    - It refuses a grant older than the last, and caps for an owner that has ended.
    - Silence changes nothing. Nor does a restart, for workers that still run.
    """

    def __init__(
        self,
        store: Store,
        host: Host,
        rules: Rules | None = None,
        is_alive: Callable[[Process], bool] = Process.is_alive,
    ) -> None:
        self._host, self._rules, self._is_alive = host, rules or Rules(), is_alive
        self.sensors = Sensors(host)
        self._holds = Holds(store, host, self.sensors)
        self._loan = Loan(self._holds, host, self.sensors)
        self._warnings = store.warnings
        narrowed = {
            name: after
            for name, entry in self._holds.entries.items()
            if not (cpu.is_cpu(name) or entry.ended or entry.lost)
            and (after := self._rules.narrowed(name, entry)) != entry
        }
        if narrowed:
            self._holds.insist(narrowed)

    @property
    def holds_devices(self) -> bool:
        return bool(self._holds.entries)

    def handle(self, request: Request, peer: Peer) -> Report:
        if request.restore:
            return self._restore(peer, request.force)
        session, warnings = f"{peer.uid}/{peer.namespace}/{request.node}", list(self._warnings)
        if request.grant:
            try:
                self._accept(request.grant, session, loan_id(request.node))
            except OSError as error:
                warnings.append(f"no cap moves, as the keeper's journal cannot be written: {error}")
        held = self._holds.entries
        self._end([n for o, n in request.release if _is_seat(held.get(n), session, o)])
        self._settle_loan(session, request.borrower)
        self.watch()
        refused = self._claim_all(request, peer, session)
        names = [*request.read, *(self._host.gpu_ids() if request.inventory else ())]
        names += [n for n, e in self._holds.entries.items() if e.session == session]
        devices = {n: self._describe(n, session) for n in dict.fromkeys(names) if not cpu.is_cpu(n)}
        if loan := self._loan.report(session):
            devices[loan_id(request.node)] = loan
        state = self._session(session)
        return Report(
            acknowledged=state.grant,
            regime=state.regime,
            group=self._rules.group,
            devices=devices,
            refused=refused,
            warnings=warnings,
        )

    def watch(self) -> None:
        """Restore the devices of workers that have exited, and retry failed writes."""
        entries = self._holds.entries.items()
        self._end([name for name, e in entries if e.worker and not self._is_alive(e.worker)])
        running = {e.owner for e in self._holds.entries.values() if e.worker and not e.ended}
        self._end([name for name, e in self._loan.entries.items() if e.owner not in running])
        self._holds.write_all()

    def _session(self, session: str) -> Session:
        return self._holds.journal.sessions.get(session) or Session()

    def _accept(self, grant: Grant, session: str, loan: str) -> None:
        journal, state = self._holds.journal, self._session(session)
        if state.grant is not None and grant.id < state.grant:
            return
        # A repeated grant can name a device that was claimed since. It may only cut that one.
        repeated = grant.id == state.grant
        if grant.regime and grant.regime not in journal.barred:
            state = replace(state, regime=grant.regime)
        changes: dict[str, Entry] = {}
        for (owner, name), cap_w in grant.caps_w:
            entry = journal.entries.get(name)
            if not math.isfinite(cap_w) or cpu.is_cpu(name):
                continue
            if name == loan:
                changes |= self._loan.aimed(session, owner, cap_w)
            elif entry and _is_seat(entry, session, owner) and not (entry.ended or entry.lost):
                # A raise that a budget has no room for yet may stop short of the floor.
                target_w = min(max(cap_w, min(entry.floor, entry.target)), entry.ceiling)
                changes[name] = entry.aimed_at(target_w)
        changes = {
            name: entry
            for name, entry in changes.items()
            if entry.target < journal.entries[name].target
            or (entry.target > journal.entries[name].target and not repeated)
        }
        # With new budgets, an idle device that was left to another writer can be claimed afresh.
        dropped = {
            name: None
            for name, entry in journal.entries.items()
            if state != self._session(session) and entry.lost and _is_seat(entry, session, CLUSTER)
        }
        if changes or not repeated:
            sessions = self._recent_sessions() | {session: replace(state, grant=grant.id)}
            self._holds.commit({**changes, **dropped}, sessions=sessions)

    def _recent_sessions(self) -> dict[str, Session]:
        sessions, used = self._holds.journal.sessions, self._holds.entries.values()
        kept = {*list(sessions)[-_REMEMBERED:], *(entry.session for entry in used)}
        return {key: state for key, state in sessions.items() if key in kept}

    def _claim_all(self, request: Request, peer: Peer, session: str) -> list[tuple[Seat, str]]:
        refused = []
        for claim in request.claim:
            entry = self._holds.entries.get(claim.seat.device)
            if entry and not entry.ended and _is_seat(entry, session, claim.seat.owner):
                continue
            try:
                self._claim(claim, peer, session, request.claim)
            except (DeviceError, OSError) as error:
                refused.append((claim.seat, str(error)))
        if owner := request.borrower:
            try:
                if not self._rules.cpus:
                    raise DeviceError("this host's keeper was started without --cpus")
                entries = self._holds.entries.values()
                if any(e.worker and not e.ended and _is_seat(e, session, owner) for e in entries):
                    self._loan.claim(session, owner)
            except (DeviceError, OSError) as error:
                refused.append((Seat(owner, loan_id(request.node)), str(error)))
        return refused

    def _claim(self, claim: Claim, peer: Peer, session: str, fellows: list[Claim]) -> None:
        (owner, name), regime = claim.seat, self._session(session).regime
        before = self._holds.entries.get(name)
        if owner.partition("/")[0] in self._holds.journal.barred:
            raise DeviceError("`raypower restore` has put this node back, and keeps it so")
        if (owner == CLUSTER) != (claim.worker is None) or not (claim.worker or regime):
            raise DeviceError(f"{name} can be held only for a worker or an administrator's budget")
        if before:
            _check_passes_on(name, before, self._session(before.session), peer, regime)
        worker = claim.worker and peer.find(claim.worker)
        if claim.worker and not worker:
            raise DeviceError(
                f"the worker on {name} has exited, or the keeper cannot see it; "
                "a keeper in a container needs the host's PID namespace and CAP_SYS_PTRACE"
            )
        workers = [c.worker and peer.find(c.worker) for c in fellows if c.seat.owner == owner]
        device = self._host.open(name)
        is_new = before is None or before.lost
        found_w = device.cap_w() if before is None or is_new else before.found
        pids = [process.pid for process in workers if process]
        terms: dict[str, Any] = {"session": session, "owner": owner}
        terms |= self._rules.bounds_w(claim, device, found_w, pids)
        if before and not is_new:
            self._holds.commit({name: replace(before, worker=worker, **terms)})
            return
        self._holds.commit({name: Entry(worker=worker, found=found_w, target=found_w, **terms)})
        self.sensors.note_cap(name, found_w)
        try:
            # Reads work for anyone. Only a write shows whether writes do.
            device.set_cap_w(found_w)
        except DeviceError:
            self._holds.insist({name: None})
            raise

    def _settle_loan(self, session: str, borrower: str | None) -> None:
        """A job that no longer borrows gives the CPUs back, once its grants have returned them."""
        self._end(
            [
                name
                for name, e in self._loan.entries.items()
                if e.session == session and e.owner != borrower and e.target == e.found
            ]
        )

    def _end(self, names: Collection[str], *, for_good: bool = False) -> None:
        changes = {}
        for name in names:
            entry = self._holds.entries[name]
            lasts = self._session(entry.session).regime and not (cpu.is_cpu(name) or entry.lost)
            if entry.ended or (entry.owner == CLUSTER and not for_good):
                continue
            if lasts and not for_good:
                entry = entry.aimed_at(min(entry.target, entry.own_ceiling))
                bounds = {"floor": entry.own_floor, "ceiling": entry.own_ceiling}
                changes[name] = replace(entry, owner=CLUSTER, worker=None, **bounds)
            else:
                changes[name] = replace(entry.aimed_at(entry.found), ended=True)
        if changes:
            self._holds.insist(changes)

    def _restore(self, peer: Peer, force: bool) -> Report:
        journal = self._holds.journal
        entries = {name: e for name, e in journal.entries.items() if _may_restore(peer, e)}
        own = {e.session for e in entries.values()} | {
            key for key in journal.sessions if _is_peers(peer, key) or peer.is_administrator
        }
        regimes = {regime for key in own if (regime := self._session(key).regime)}
        if regimes and not force:
            gpus = [e for name, e in entries.items() if not (cpu.is_cpu(name) or e.lost)]
            rise_w = sum(max(0.0, entry.found - entry.target) for entry in gpus)
            return Report(
                error=f"this node is under an administrator's budget. Restoring raises its caps by "
                f"{rise_w:.0f} W, and can exceed the budget by that much; add --force to do it"
            )
        jobs = {entry.owner.partition("/")[0] for entry in entries.values()} - {CLUSTER}
        self._holds.insist(
            {},
            barred=tuple(dict.fromkeys((*journal.barred, *jobs, *regimes)))[-_REMEMBERED:],
            sessions={
                key: replace(state, regime=None) if key in own else state
                for key, state in journal.sessions.items()
            },
        )
        self._end(entries, for_good=True)
        self._holds.write_all()
        return Report(
            restored=[self._outcome(name, entry) for name, entry in entries.items()],
            warnings=self._warnings,
        )

    def _outcome(self, name: str, entry: Entry) -> tuple[str, bool, str]:
        if name in self._holds.entries:
            return name, False, self._holds.errors.get(name, "waits for its job's GPUs")
        with suppress(DeviceError):
            limit = self._holds.limit(name)
            if abs((value := limit.read()) - entry.found) < 1:
                return name, True, f"as found, at {value:g} {limit.unit}"
        return name, True, "left alone, as another writer has changed it"

    def _describe(self, name: str, session: str) -> DeviceReport:
        report = DeviceReport(error=self._holds.errors.get(name))
        try:
            sensed = self.sensors.of(name)
            report.cap_w, report.range_w = sensed.cap_w, sensed.range_w
            report.telemetry = sensed.telemetry
        except DeviceError as error:
            report.error = str(error)
        if entry := self._holds.entries.get(name):
            self._holds.check(name, report.cap_w)
            ours_w = () if entry.lost and report.cap_w else (entry.target, *entry.earlier)
            report.hold = Hold(
                owner=entry.owner if entry.session == session else "another client",
                found_w=entry.found,
                floor_w=entry.floor,
                ceiling_w=entry.ceiling,
                high_w=max((report.cap_w or 0.0, *ours_w)),
                lost=entry.lost,
                orphan=entry.owner == CLUSTER and entry.session != session,
            )
            if entry.lost:
                report.error = f"another writer changed the cap of {name}, so raypower has let go"
        return report


def _is_seat(entry: Entry | None, session: str, owner: str) -> bool:
    return entry is not None and (entry.session, entry.owner) == (session, owner)


def _is_peers(peer: Peer, session: str) -> bool:
    return session.startswith(f"{peer.uid}/{peer.namespace}/")


def _may_restore(peer: Peer, entry: Entry) -> bool:
    inherited = entry.owner == CLUSTER and entry.session.startswith(f"{peer.uid}/")
    return peer.is_administrator or inherited or _is_peers(peer, entry.session)


def _check_passes_on(
    name: str, entry: Entry, holder: Session, peer: Peer, regime: str | None
) -> None:
    """Only a device with no job passes on: under the same budgets, or from a pod that is gone."""
    if entry.ended:
        raise DeviceError(f"{name} is not yet restored from its last job")
    if entry.owner != CLUSTER:
        raise DeviceError(f"{name} is shared with another job, for which it is held")
    uid, namespace, _ = entry.session.split("/", 2)
    is_heir = regime == holder.regime or namespace == peer.namespace or not is_inhabited(namespace)
    if not (regime and uid == str(peer.uid) and is_heir):
        raise DeviceError(
            f"{name} is held under an administrator's budget; "
            "run `raypower up CONFIG` on this cluster, or `raypower restore --force` on the node"
        )
