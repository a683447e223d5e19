"""Entries for the history's tests."""

from raypower.report.history.entries import Batch, JobEntry, LevelSample, Use, WindowEntry
from raypower.report.history.queries import energy
from raypower.report.history.store import History

# 2026-03-02 00:00 UTC.
T0 = 1_772_409_600
HOUR = 3600
DAY = 86400
KWH = 3.6e6


def job(job_id, team=None, **changes):
    entry = JobEntry(job_id, f"run-{job_id}", team, "gpu-red", False, 8, T0, None, None)
    return entry._replace(**changes)


def use(user, start_s, end_s, kwh, **changes):
    """Of one GPU. Its times count from `T0`."""
    entry = Use(user, None, False, T0 + start_s, T0 + end_s, end_s - start_s, kwh * KWH)
    return entry._replace(**changes)


def sample(level, start_s, end_s, limit_w, caps_w, power_w, host=None):
    return LevelSample(level, host, False, T0 + start_s, T0 + end_s, limit_w, caps_w, power_w)


def window(**changes):
    """An hour under 2,000 W at a draw of 1,800 W, which came into force after 4 s."""
    terms = ("w1", 1, "cluster", False, 2000.0, T0, T0 + HOUR, 60.0, False)
    return WindowEntry(*terms, T0 + 4, HOUR, 4, 3, 0, 1800 * HOUR, 2100)._replace(**changes)


def written(folder, **entries):
    history = History(folder)
    history.write(Batch(**entries))
    return history


def query(folder, since_s=None, until_s=None, by="job", **more):
    """Its times count from `T0`."""
    since_s, until_s = (None if time_s is None else T0 + time_s for time_s in (since_s, until_s))
    return energy(folder, since_s, until_s, by, **more)


def kwh_by(folder, by, *times_s, **more):
    return {row[by]: row["energy_kwh"] for row in query(folder, *times_s, by=by, **more)["rows"]}


def thin_fully(history, now_s):
    while history.thin(T0 + now_s):
        pass
