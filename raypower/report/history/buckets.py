"""Cuts spans of time at the edges of buckets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypower.arrays import Floats
from raypower.report.history.retention import AGE_LIMITS_DAYS, DAY_S

# A longer span comes from a clock that was unset. Its end is the more credible.
_LONGEST_SPAN_S = AGE_LIMITS_DAYS[-1] * DAY_S


class Pieces(NamedTuple):
    """Piece `i` lies in the bucket that starts at `bucket_s[i]`, and is a share of one span."""

    span: NDArray[np.int64]
    bucket_s: NDArray[np.int64]
    start_s: Floats
    end_s: Floats
    share: Floats

    def select(self, which: NDArray[Any]) -> "Pieces":
        return Pieces(*(column[which] for column in self))

    def cut(self, width_s: int) -> "Pieces":
        first = np.floor(self.start_s / width_s).astype(np.int64)
        counts = np.maximum(np.ceil(self.end_s / width_s).astype(np.int64) - first, 1)
        parent = np.repeat(np.arange(len(counts)), counts)
        place = np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
        bucket_s = (first[parent] + place) * width_s
        start_s = np.maximum(self.start_s[parent], bucket_s)
        end_s = np.minimum(self.end_s[parent], bucket_s + width_s)
        whole_s = (self.end_s - self.start_s)[parent]
        share = np.divide(end_s - start_s, whole_s, out=np.ones(len(parent)), where=whole_s > 0)
        return Pieces(self.span[parent], bucket_s, start_s, end_s, self.share[parent] * share)


def cut_into_days(spans: Sequence[tuple[float, float]]) -> Pieces:
    """The ends of a span may be in either order, as the clock may have stepped back in it."""
    ends_s = np.sort(np.array(spans, dtype=float).reshape(-1, 2), axis=1)
    if not np.isfinite(ends_s).all():
        raise ValueError("a time is not a finite number")
    end_s = ends_s[:, 1]
    start_s = np.maximum(ends_s[:, 0], end_s - _LONGEST_SPAN_S)
    span = np.arange(len(spans))
    return Pieces(span, np.zeros_like(span), start_s, end_s, np.ones(len(spans))).cut(DAY_S)
