"""The real ledger and keepers on a virtual clock, under every fault, in a seeded random order.

The caps wanted are random and take no heed of the budgets, so that only the ledger keeps them.
"""

import random
from contextlib import suppress
from itertools import count

from raypower.budget.ledger import Budget, Ledger
from raypower.coordinator.nodes import NodeState
from raypower.protocol.grants import Seat
from raypower.protocol.ids import CLUSTER
from raypower.protocol.keeper import Claim, Request
from raypower.protocol.messages import Heartbeat
from raypower.protocol.process import Process
from tests.fakes import Crash, FakeHost

NODES, GPUS_EACH = 3, 2


class Broken(AssertionError):
    """A budget that was in force was exceeded."""


class World:
    """With a `budget_id` it has a cluster's and a rack's budgets. Its jobs have their own."""

    def __init__(self, seed, budget_id, ledger_class=Ledger):
        self.random, self.budget_id, self.ledger_class = (
            random.Random(seed),
            budget_id,
            ledger_class,
        )
        self.names = [[f"g{n}{g}" for g in range(GPUS_EACH)] for n in range(NODES)]
        self.hosts = [FakeHost(names) for names in self.names]
        self.gpus = {name: gpu for host in self.hosts for name, gpu in host.gpus.items()}
        self.ids, self.faulty, self.writes = count(1), True, 0
        for host in self.hosts:
            host.before_write = host.store.before_save = self._maybe_crash
            host.after_write = self._check
        self.budgets = {}
        if budget_id:
            self.budgets["cluster"] = Budget(3000, list(self.gpus), lasting=True)
            self.budgets["rack"] = Budget(1900, self.names[0] + self.names[1], lasting=True)
        self.in_force, self.up, self.down, self.cut_off = set(), [], [], set()
        self.grants, self.wanted_w = [None] * NODES, dict.fromkeys(self.gpus, 400.0)
        self.owners, self.pids, self.sites = {}, {}, {}
        self.restart_coordinator()
        for slot in range(GPUS_EACH):
            self.restart_job(slot)

    def run(self, events):
        actions = {
            self.beat: 30,
            self.deliver_heartbeat: 30,
            self.deliver_grant: 30,
            self.wish: 8,
            self.watch: 3,
            self.break_or_mend: 2,
            self.partition: 0.5,
            self.restart_keeper: 0.5,
            self.restart_agent: 0.5,
            self.restart_coordinator: 0.4,
            self.restart_job: 0.2,
            self.change_budget: 0.2,
        }
        for action in self.random.choices(list(actions), list(actions.values()), k=events):
            action()

    def heal(self):
        """Returns whether, with the faults over, caps that fit every budget are reached."""
        self.faulty, self.up, self.down, self.cut_off = False, [], [], set()
        for gpu in self.gpus.values():
            gpu.broken = False
        for host in self.hosts:
            host.store.full = False
        for watts in (250.0, 300.0):
            self.wanted_w = dict.fromkeys(self.gpus, watts)
            for n in list(range(NODES)) * 8:
                self.beat(n)
                self.deliver_heartbeat()
                self.deliver_grant()
        return all(g.watts == 300 for g in self.gpus.values()) and self.in_force == set(
            self.budgets
        )

    def beat(self, n=None):
        n = self._node(n)
        claims = [
            Claim(
                seat=Seat(self.owners[slot], name),
                worker=Process(self.pids[slot], 0),
                max_cap_w=700,
            )
            for slot, name in enumerate(self.names[n])
        ]
        with self._keeper_may_crash(n):
            report = self.hosts[n].ask(Request(grant=self.grants[n], claim=claims, inventory=True))
            self.up.append(Heartbeat(node=str(n), host="", number=next(self.ids), report=report))

    def deliver_heartbeat(self):
        heartbeat = self._take(self.up)
        if heartbeat is None or heartbeat.node in self.cut_off:
            return
        node, site = heartbeat.node, NodeState(heartbeat.node)
        site.on_heartbeat(heartbeat, 0.0)
        standings = site.standings(self.budget_id)
        if not self.ledger.on_report(
            node, heartbeat.number, heartbeat.report.acknowledged, standings
        ):
            return
        self.sites[node] = site
        self._open_job_budgets()
        seats = [Seat(d.hold.owner, name) for name, d in site.devices.items() if d.hold]
        known = {CLUSTER, *self.opened}
        wanted_w = {seat: self.wanted_w[seat.device] for seat in seats if seat.owner in known}
        self.down.append((int(node), self.ledger.grant(node, wanted_w)))
        self.in_force |= {key for key in self.opened if not self.ledger.shortfall_w(key)}

    def deliver_grant(self):
        if reply := self._take(self.down):
            self.grants[reply[0]] = reply[1]

    def wish(self):
        self.wanted_w[self.random.choice(list(self.gpus))] = self.random.choice(
            (200.0, 400.0, 700.0)
        )

    def watch(self):
        with self._keeper_may_crash(n := self._node()):
            self.hosts[n].keeper.watch()
            self.hosts[n].keeper.sensors.sweep()

    def break_or_mend(self):
        self.random.choice(list(self.gpus.values())).broken = self.random.random() < 0.2
        self.hosts[self._node()].store.full = self.random.random() < 0.1

    def partition(self):
        self.cut_off = {str(n) for n in range(NODES) if self.random.random() < 0.15}

    def restart_keeper(self):
        self.hosts[self._node()].restart_keeper()

    def restart_agent(self):
        self.grants[self._node()] = None

    def restart_coordinator(self):
        self.ledger = self.ledger_class(next(self.ids), self.budget_id)
        self.sites, self.opened = {}, set()
        for n, names in enumerate(self.names if self.budget_id else ()):
            self.ledger.expect(str(n), dict.fromkeys(names, 700.0))
        for key, budget in self.budgets.items():
            if budget.lasting:
                self._open(key)

    def restart_job(self, slot=None):
        """A job has one slot of every node. Its budget ends as its workers exit."""
        slot = self.random.randrange(GPUS_EACH) if slot is None else slot
        if old := self.owners.get(slot):
            self.in_force.discard(old)
            self.opened.discard(old)
            self.ledger.close(old)
            del self.budgets[old]
            for host in self.hosts:
                host.exited.add(self.pids[slot])
        self.pids[slot] = next(self.ids)
        self.owners[slot] = owner = f"job{self.pids[slot]}/0#0"
        self.budgets[owner] = Budget(1500, [names[slot] for names in self.names])

    def change_budget(self):
        if self.budget_id:
            limit_w = self.random.choice((2400, 3000, 3300))
            if limit_w < self.budgets["cluster"].limit_w:
                self.in_force.discard("cluster")
            self.budgets["cluster"] = self.budgets["cluster"]._replace(limit_w=limit_w)
            self._open("cluster")

    def _open_job_budgets(self):
        holders = {
            n: d.hold.owner for s in self.sites.values() for n, d in s.devices.items() if d.hold
        }
        for owner in set(self.owners.values()) - self.opened:
            if all(holders.get(name) == owner for name in self.budgets[owner].devices):
                self._open(owner)

    def _open(self, key):
        self.ledger.open(key, self.budgets[key])
        self.opened.add(key)

    def _take(self, messages):
        """Mostly the newest. Some are lost, some stay to come again, and some come very late."""
        del messages[:-60]
        if not messages or not self.faulty:
            return messages.pop() if messages else None
        index = self.random.randrange(len(messages)) if self.random.random() < 0.3 else -1
        fate = self.random.random()
        message = messages[index] if fate < 0.2 else messages.pop(index)
        return message if fate < 0.9 else None

    def _node(self, n=None):
        return self.random.randrange(NODES) if n is None else n

    def _keeper_may_crash(self, n):
        self._busy = self.hosts[n]
        return suppress(Crash)

    def _maybe_crash(self):
        if self.faulty and self.random.random() < 0.02:
            self._busy.restart_keeper()
            raise Crash

    def _check(self):
        self.writes += bool(self.in_force)
        for key in self.in_force:
            limit_w, devices, _ = self.budgets[key]
            if (total_w := sum(self.gpus[name].watts for name in devices)) > limit_w:
                raise Broken(f"{key} is at {total_w} W of {limit_w} W")
        self._maybe_crash()


def survive(seed, events, ledger_class=Ledger):
    """Returns the number of writes that were checked against a budget in force."""
    world = World(seed, "budget_id" if seed % 2 else None, ledger_class)
    world.run(events)
    assert world.heal(), f"control did not resume with seed {seed}"
    return world.writes
