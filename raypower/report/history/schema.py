"""The tables of the history, and how a row is added to one that is already there."""

from raypower.report.history.retention import Table

FORMAT = 1

# `first_s` and `last_s` bound the time that was really used, and count from `start_s`.
_USE_COLUMNS = """(
    width_s INTEGER, start_s INTEGER, account INTEGER, first_s REAL, last_s REAL,
    gpu_s REAL, energy_j REAL, estimated_j REAL, unread_gpu_s REAL,
    PRIMARY KEY (width_s, start_s, account)) WITHOUT ROWID"""

# Each quantity is an integral over time, beside the seconds for which it was known.
_SAMPLE_COLUMNS = """(
    width_s INTEGER, start_s INTEGER, level INTEGER, peak_w REAL, sampled_s REAL,
    limit_j REAL, limit_s REAL, caps_j REAL, caps_s REAL, power_j REAL, power_s REAL,
    PRIMARY KEY (width_s, start_s, level)) WITHOUT ROWID"""

TABLES = {
    "jobs": """(
        id TEXT PRIMARY KEY, name TEXT, team TEXT, mode TEXT, is_simulated INTEGER, gpus INTEGER,
        started_s REAL, ended_s REAL, outcome TEXT) WITHOUT ROWID""",
    "savings": """(
        job_id TEXT, epoch INTEGER, saved_j REAL, low_j REAL, high_j REAL,
        PRIMARY KEY (job_id, epoch)) WITHOUT ROWID""",
    # An account is one user's GPUs in one group. `energy_j` is all that it has ever used.
    "accounts": """(
        id INTEGER PRIMARY KEY, user TEXT, group_name TEXT, is_simulated INTEGER,
        energy_j REAL DEFAULT 0, UNIQUE (user, group_name, is_simulated))""",
    "uses": _USE_COLUMNS,
    # Here `account` is 1 for simulated GPUs, and 0 for real ones.
    "totals": _USE_COLUMNS,
    "levels": """(
        id INTEGER PRIMARY KEY, name TEXT, host TEXT, is_simulated INTEGER,
        UNIQUE (name, host, is_simulated))""",
    "level_samples": _SAMPLE_COLUMNS,
    "node_samples": _SAMPLE_COLUMNS,
    "changes": """(
        time_s REAL, level TEXT, change TEXT, cause TEXT, UNIQUE (time_s, level, change, cause))""",
    "windows": """(
        id TEXT, epoch INTEGER, level TEXT, is_simulated INTEGER, limit_w REAL, from_s REAL,
        until_s REAL, ramp_s REAL, is_cancelled INTEGER, complied_s REAL, watched_s REAL,
        pending_s REAL, over_s REAL, unmeasured_s REAL, energy_j REAL, peak_w REAL,
        wall_limit_w REAL, PRIMARY KEY (id, epoch)) WITHOUT ROWID""",
    # Until a day `is_swept`, it may still have buckets that its age class does without.
    "days": "(start_s INTEGER PRIMARY KEY, age_class INTEGER, is_swept INTEGER)",
    "meters": "(id INTEGER PRIMARY KEY CHECK (id = 1), content BLOB)",
    # The histories that are on their way into this one. See `moving`.
    "arrivals": "(token TEXT PRIMARY KEY, folder TEXT, is_newer INTEGER, is_merged INTEGER)",
}

USE_AMOUNTS = ("gpu_s", "energy_j", "estimated_j", "unread_gpu_s")
SAMPLE_AMOUNTS = ("sampled_s", "limit_j", "limit_s", "caps_j", "caps_s", "power_j", "power_s")


def add_jobs(rows: str) -> str:
    """A coordinator that has restarted may know neither a job's start nor its GPUs."""
    return f"""
        INSERT INTO main.jobs {rows} ON CONFLICT (id) DO UPDATE SET
        name = excluded.name, team = excluded.team, mode = excluded.mode,
        is_simulated = excluded.is_simulated, gpus = max(gpus, excluded.gpus),
        started_s = min(started_s, excluded.started_s),
        ended_s = excluded.ended_s, outcome = excluded.outcome"""


def add_uses(table: Table, rows: str) -> str:
    """A statement that adds `rows`, which is a VALUES or SELECT clause, to the table."""
    return f"""
        INSERT INTO main.{table.name} {rows} ON CONFLICT (width_s, start_s, account) DO UPDATE SET
        first_s = min(first_s, excluded.first_s), last_s = max(last_s, excluded.last_s),
        {_sums(USE_AMOUNTS)}"""


def add_samples(table: Table, rows: str) -> str:
    return f"""
        INSERT INTO main.{table.name} {rows} ON CONFLICT (width_s, start_s, level) DO UPDATE SET
        peak_w = coalesce(max(peak_w, excluded.peak_w), peak_w, excluded.peak_w),
        {_sums(SAMPLE_AMOUNTS)}"""


def _sums(columns: tuple[str, ...]) -> str:
    return ", ".join(f"{column} = {column} + excluded.{column}" for column in columns)
