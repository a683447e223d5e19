"""The rows of an energy query: one for each job, team, group or day."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypower.report.fields import Fields
from raypower.report.history import local_days
from raypower.report.history.database import loaded, stored
from raypower.report.history.entries import IDLE, UNMANAGED
from raypower.report.history.retention import HOUR_S
from raypower.report.history.sums import Amounts, Sums
from raypower.report.wording import J_PER_KWH

# No meter resolves so few joules or seconds. They are what a correction left by rounding.
_ROUNDING = 1e-3
_JOB_FIELDS = ("name", "team", "mode", "gpus", "started_s", "ended_s", "outcome")
_UNKNOWN_JOB = (None,) * len(_JOB_FIELDS)
_KINDS = {IDLE: "idle", UNMANAGED: "unmanaged"}
# Old releases of SQLite take no more than 999 parameters.
_IDS_AT_ONCE = 900
_ACCOUNTS = "SELECT id, user, group_name, is_simulated FROM accounts WHERE id IN ({})"
_JOBS = f"SELECT id, {', '.join(_JOB_FIELDS)} FROM jobs WHERE id IN ({{}})"
# Each is for a joule of the job's energy, so that it is prorated as that is.
_SAVINGS = """
    SELECT job_id, saved_j / energy_j, low_j / energy_j, high_j / energy_j FROM (
        SELECT job_id, sum(saved_j) AS saved_j, sum(low_j) AS low_j, sum(high_j) AS high_j,
            (SELECT total(energy_j) FROM accounts WHERE user = job_id) AS energy_j
        FROM savings WHERE job_id IN ({}) GROUP BY job_id)
    WHERE energy_j > 0 AND saved_j + low_j + high_j IS NOT NULL"""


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

    def add(self, amounts: Amounts, saving_per_j: tuple[float, ...] | None) -> None:
        self.amounts.add(amounts)
        if saving_per_j:
            saved, low, high = saving_per_j
            self.covered_j += amounts.energy_j
            self.saved_j += saved * amounts.energy_j
            self.low_j += low * amounts.energy_j
            self.high_j += high * amounts.energy_j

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
    """One user's GPUs in one group, in the range."""

    user: str
    group: str | None
    is_simulated: bool
    amounts: Amounts


class Accounts:
    """Those that used anything in a range, with what is known of their jobs."""

    def __init__(self, connection: sqlite3.Connection, sums: dict[int, Amounts]) -> None:
        self._accounts = [
            Account(user, group, bool(is_simulated), sums[key])
            for key, user, group, is_simulated in _look_up(connection, _ACCOUNTS, sums)
        ]
        users = {account.user for account in self._accounts}
        self._jobs = {row[0]: row[1:] for row in _look_up(connection, _JOBS, users)}
        self._savings = {row[0]: row[1:] for row in _look_up(connection, _SAVINGS, users)}

    @property
    def are_all_simulated(self) -> bool:
        return bool(self._accounts) and all(account.is_simulated for account in self._accounts)

    def total(self, is_simulated: bool) -> Fields:
        return self._tally(a for a in self._accounts if a.is_simulated == is_simulated)

    def rows(self, by: str) -> list[Fields]:
        """By `job`, `team` or `group`. The largest comes first."""
        key_of: Callable[[Account], Any] = {
            "job": lambda account: account.user,
            "team": self._team,
            "group": lambda account: account.group,
        }[by]
        members = defaultdict(list)
        for account in self._accounts:
            members[key_of(account), account.is_simulated].append(account)
        rows = [
            self._head(by, key) | {"simulated": is_simulated} | self._tally(accounts)
            for (key, is_simulated), accounts in members.items()
        ]
        return sorted(rows, key=lambda row: -row["energy_kwh"])

    def _team(self, account: Account) -> tuple[str | None, str]:
        """With the kind, which tells the idle GPUs from a team that calls itself by their name."""
        if account.user in _KINDS:
            return account.user, _KINDS[account.user]
        return self._jobs.get(account.user, _UNKNOWN_JOB)[_JOB_FIELDS.index("team")], "jobs"

    def _head(self, by: str, key: Any) -> Fields:
        if by == "group":
            return {"group": key}
        if by == "team":
            return dict(zip(("team", "kind"), key, strict=True))
        job = dict(zip(_JOB_FIELDS, self._jobs.get(key, _UNKNOWN_JOB), strict=True))
        return {"job": key, **job, "gpus": job["gpus"] or None, "kind": _KINDS.get(key, "jobs")}

    def _tally(self, accounts: Iterable[Account]) -> Fields:
        tally = Tally()
        for account in accounts:
            tally.add(account.amounts, self._savings.get(account.user))
        return tally.fields()


def _look_up(
    connection: sqlite3.Connection, query: str, keys: Iterable[Any]
) -> Iterator[tuple[Any, ...]]:
    """`query` has braces where the keys go."""
    values = stored(sorted(keys))
    for first in range(0, len(values), _IDS_AT_ONCE):
        some = values[first : first + _IDS_AT_ONCE]
        yield from map(loaded, connection.execute(query.format(",".join("?" * len(some))), some))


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
