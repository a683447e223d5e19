"""The days of a client's time zone, which the coordinator's host may know nothing of."""

import math
from collections.abc import Iterator, Sequence
from datetime import date, timedelta

from raypower.report.history.retention import DAY_S

# A time zone, as the times at which its offset from UTC changes, each with the new offset in
# seconds, oldest first. The first offset also holds before its time. With none, it is UTC.
UtcOffsets = Sequence[tuple[float, int]]

_UNIX_EPOCH = date(1970, 1, 1)


def split(since_s: float, until_s: float, zone: UtcOffsets) -> Iterator[tuple[str, float, float]]:
    """Cut a range at each local midnight. A day on which the offset changes comes in two parts."""
    offsets_s = [offset_s for _, offset_s in zone] or [0]
    ends_s = [*(time_s for time_s, _ in zone[1:]), math.inf]
    start_s = since_s
    for offset_s, offset_end_s in zip(offsets_s, ends_s, strict=True):
        while start_s < min(offset_end_s, until_s):
            day = math.floor((start_s + offset_s) / DAY_S)
            end_s = min((day + 1) * DAY_S - offset_s, offset_end_s, until_s)
            yield (_UNIX_EPOCH + timedelta(days=day)).isoformat(), start_s, end_s
            start_s = end_s
