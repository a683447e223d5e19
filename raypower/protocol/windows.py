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
