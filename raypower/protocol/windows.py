"""A budget window: a limit that applies for some time, beside a level's standing one."""

from msgspec import Struct


class Window(Struct, kw_only=True, frozen=True):
    """`limit_w` is in GPU watts, and holds from `from_s` to `until_s`, in Unix time.

    The limit falls to it over the `ramp_s` before, and rises again over the `ramp_s` after.
    With no `until_s`, it holds until it is cancelled.
    """

    id: str
    level: str
    limit_w: float
    from_s: float
    until_s: float | None = None
    ramp_s: float = 0.0
    # Whether it cuts paused jobs too.
    force: bool = False
    # When it was set. Its ramp down begins no earlier.
    set_s: float = 0.0
    # The sum of the level's caps as found. The ramps go no higher.
    found_w: float | None = None
    # For a limit that was given at the wall: what the level's nodes then drew besides their GPUs.
    overhead_w: float | None = None
    # When it took its latest step down, or None if it has not begun.
    reached_s: float | None = None
