"""The rows of an energy query: one for each job, team, group or day."""

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypower.report.fields import Fields
from raypower.report.history import local_days
from raypower.report.history.database import loaded
from raypower.report.history.entries import IDLE, UNMANAGED
from raypower.report.history.retention import HOUR_S
from raypower.report.history.sums import Amounts, Sums

J_PER_KWH = 3.6e6

# No meter resolves so few joules or seconds. They are what a correction left by rounding.
_ROUNDING = 1e-3
_JOB_FIELDS = ("name", "team", "mode", "gpus", "started_s", "ended_s", "outcome")
# Old releases of SQLite take no more than 999 parameters.
_IDS_AT_ONCE = 900
_ACCOUNTS = f"""
    SELECT accounts.id, user, group_name, accounts.is_simulated,
        (SELECT total(energy_j) FROM accounts AS own WHERE own.user = accounts.user),
        sum(saved_j), sum(low_j), sum(high_j), {", ".join(_JOB_FIELDS)}
    FROM accounts LEFT JOIN jobs ON jobs.id = user LEFT JOIN savings ON job_id = user
    WHERE accounts.id IN ({{}}) GROUP BY accounts.id"""


@dataclass(slots=True)
class Tally:
    """`covered_j` is the energy of the jobs whose saving is known.

    The ends of their intervals add up, which holds however their errors are related.
    """

    amounts: Amounts = field(default_factory=Amounts)
    covered_j: float = 0.0
    saved_j: float = 0.0
    low_j: float = 0.0
    high_j: float = 0.0

    def add(self, other: "Tally") -> None:
        self.amounts.add(other.amounts)
        self.covered_j += other.covered_j
        self.saved_j += other.saved_j
        self.low_j += other.low_j
        self.high_j += other.high_j

    def fields(self) -> Fields:
        """A correction is a negative use, so rounding can leave a sum just under zero."""
        energy_j = max(0.0, self.amounts.energy_j)
        is_known = self.covered_j > 0
        return {
            "energy_kwh": energy_j / J_PER_KWH,
            "gpu_hours": max(0.0, self.amounts.gpu_s) / HOUR_S,
            "estimated_share": _share(self.amounts.estimated_j, energy_j),
            "unread_gpu_hours": _above_rounding(self.amounts.unread_gpu_s) / HOUR_S,
            "saved_kwh": self.saved_j / J_PER_KWH if is_known else None,
            "saved_low_kwh": self.low_j / J_PER_KWH if is_known else None,
            "saved_high_kwh": self.high_j / J_PER_KWH if is_known else None,
            "saving_inconclusive": self.low_j <= 0 <= self.high_j if is_known else None,
            "saving_coverage": _share(self.covered_j, energy_j) if is_known else None,
        }


def _above_rounding(amount: float) -> float:
    return amount if amount > _ROUNDING else 0.0


def _share(part_j: float, whole_j: float) -> float | None:
    return min(1.0, _above_rounding(part_j) / whole_j) if whole_j else None


class Account(NamedTuple):
    """One user's GPUs in one group, in the range. `job` is all None where it is not known."""

    user: str
    group: str | None
    is_simulated: bool
    job: Fields
    tally: Tally

    @property
    def kind(self) -> str:
        return {IDLE: "idle", UNMANAGED: "unmanaged"}.get(self.user, "jobs")


def read_accounts(connection: sqlite3.Connection, sums: dict[int, Amounts]) -> list[Account]:
    accounts = []
    ids = sorted(sums)
    for first in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[first : first + _IDS_AT_ONCE]
        for row in connection.execute(_ACCOUNTS.format(",".join("?" * len(some))), some):
            key, user, group, is_simulated, lifetime_j, *rest = loaded(row)
            saving_j = rest[:3]
            job = dict(zip(_JOB_FIELDS, rest[3:], strict=True))
            job["gpus"] = job["gpus"] or None
            tally = Tally(sums[key])
            energy_j = tally.amounts.energy_j
            if None not in saving_j and lifetime_j > 0:
                prorated_j = (joules * energy_j / lifetime_j for joules in saving_j)
                tally = Tally(tally.amounts, energy_j, *prorated_j)
            accounts.append(Account(user, group, bool(is_simulated), job, tally))
    return accounts


def total(accounts: Iterable[Account]) -> Fields:
    tally = Tally()
    for account in accounts:
        tally.add(account.tally)
    return tally.fields()


def _job(account: Account) -> Fields:
    return {"job": account.user, **account.job, "kind": account.kind}


def _team(account: Account) -> Fields:
    """`kind` tells the idle GPUs from a team that calls itself by their name."""
    team = account.job["team"] if account.kind == "jobs" else account.user
    return {"team": team, "kind": account.kind}


def _group(account: Account) -> Fields:
    return {"group": account.group}


HEADS: dict[str, Callable[[Account], Fields]] = {"job": _job, "team": _team, "group": _group}


def by_head(accounts: Iterable[Account], by: str) -> list[Fields]:
    """The largest comes first."""
    heads: dict[tuple[Any, ...], tuple[Fields, Tally]] = {}
    for account in accounts:
        head = HEADS[by](account) | {"simulated": account.is_simulated}
        key = tuple(head.values())
        if key not in heads:
            heads[key] = (head, Tally())
        heads[key][1].add(account.tally)
    rows = [head | tally.fields() for head, tally in heads.values()]
    return sorted(rows, key=lambda row: -row["energy_kwh"])


def by_day(sums: Sums, since_s: float, until_s: float, zone: local_days.UtcOffsets) -> list[Fields]:
    """A saving is measured over a whole job, so a day has none."""
    days: dict[tuple[str, bool], Amounts] = {}
    for day, start_s, end_s in local_days.split(since_s, until_s, zone):
        for is_simulated, amounts in sums.by_kind(start_s, end_s, (since_s, until_s)).items():
            days.setdefault((day, is_simulated), Amounts()).add(amounts)
    return [
        {"day": day, "simulated": is_simulated} | Tally(amounts).fields()
        for (day, is_simulated), amounts in sorted(days.items())
    ]
