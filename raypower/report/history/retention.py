"""How fine the history is, by the age of each day.

A table holds the same time at several widths of bucket, and the widest holds all of it.
So thinning only deletes the narrow buckets, and cannot change a total.
Each UTC day has an age class, which says which widths it still has.
"""

from typing import NamedTuple

MINUTE_S = 60
# Every time zone's offset is a multiple of this, so local midnight never cuts such a bucket.
QUARTER_S = 900
HOUR_S = 3600
DAY_S = 86400

# A day enters the next age class once it has been over for this many days. They are enough for
# yesterday, for the last calendar week, for the last quarter, and for the same month a year ago.
AGE_LIMITS_DAYS = (1, 15, 93, 400)
OLDEST_CLASS = len(AGE_LIMITS_DAYS)

# Above this size, days are thinned early. It leaves room under 1 GB for the journal of a write.
SIZE_LIMIT_BYTES = 800_000_000


class Table(NamedTuple):
    """`finest_s` has the narrowest bucket of each age class, or None where nothing is kept."""

    name: str
    finest_s: tuple[int | None, ...]

    def widths_s(self, age_class: int = 0) -> list[int]:
        """Those that a day of this class has, narrowest first."""
        return sorted({width_s for width_s in self.finest_s[age_class:] if width_s})


USES = Table("uses", (MINUTE_S, QUARTER_S, HOUR_S, DAY_S, DAY_S))
# The sum of all uses. It is small, and gives local days however old they are.
TOTALS = Table("totals", (QUARTER_S,) * 5)
LEVEL_SAMPLES = Table("level_samples", (MINUTE_S, QUARTER_S, HOUR_S, HOUR_S, DAY_S))
# Nodes outnumber the other levels by far.
NODE_SAMPLES = Table("node_samples", (QUARTER_S, HOUR_S, DAY_S, DAY_S, None))
TABLES = (USES, TOTALS, LEVEL_SAMPLES, NODE_SAMPLES)


def age_class(day_s: int, now_s: float) -> int:
    """That which is due for the UTC day that starts at `day_s`."""
    age_days = (now_s - day_s) / DAY_S - 1
    return sum(age_days >= limit for limit in AGE_LIMITS_DAYS)
