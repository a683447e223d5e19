"""Lead: how long before the last GPU each GPU arrives at the marks."""

import numpy as np

from raypower.arrays import Floats
from raypower.config import Aggregate


def leads_s(marks_s: Floats, aggregate: Aggregate) -> Floats | None:
    """Each GPU's lead in one step, or None if the marks cannot be trusted.

    Only marks that every GPU reached count: a gap would make its GPU look like the straggler.
    """
    if (marks_s < 0).any() or np.isinf(marks_s).any():
        return None
    shared_s = marks_s[:, ~np.isnan(marks_s).any(axis=0)]
    if shared_s.size == 0:
        return None
    ahead_s = shared_s.max(axis=0) - shared_s
    if aggregate == "last":
        return np.asarray(ahead_s[:, -1])
    return np.asarray(ahead_s.sum(axis=1) if aggregate == "sum" else ahead_s.max(axis=1))
