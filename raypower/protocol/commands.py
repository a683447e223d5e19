"""What a client may ask of the coordinator.

A command travels as plain values, since the relay that carries it may have no raypower.
"""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

import raypower
from raypower.protocol.messages import PROTOCOL, VersionError, mismatch


class Command(Struct, frozen=True, forbid_unknown_fields=True):
    """One with an unknown field is refused: to pass over that would do what was not asked."""

    verb: ClassVar[str]
    # Fields that an earlier coordinator does not know. They are sent only if they are true.
    added: ClassVar[tuple[str, ...]] = ()


class Up(Command, frozen=True):
    """Start or replace the administrator's budgets. With no `settings`, the last ones stay.

    With `keep`, nodes that `restore` took out stay out.
    """

    verb = "up"
    settings: dict[str, Any] | None
    keep: bool = False


class SetBudget(Command, frozen=True):
    """`watts` is as the user wrote it, or None for no limit. `wall` is any truth value."""

    verb = "budget"
    added = ("force", "dry_run")
    level: str
    watts: Any
    wall: Any = False
    force: bool = False
    dry_run: bool = False


class SetWindow(Command, frozen=True):
    """As `SetBudget`, for some time. With no `from_s`, its ramp down begins now.

    Times are in Unix seconds. `for_s` is the time from `from_s` to the end.
    """

    verb = "budget-window"
    level: str
    watts: Any
    wall: bool = False
    from_s: float | None = None
    until_s: float | None = None
    for_s: float | None = None
    ramp_s: float = 0.0
    force: bool = False
    dry_run: bool = False


class CancelWindow(Command, frozen=True):
    verb = "cancel-window"
    id: str


class SetMode(Command, frozen=True):
    verb = "mode"
    job: str
    mode: str


class Pause(Command, frozen=True):
    verb = "pause"
    job: str


class Resume(Command, frozen=True):
    verb = "resume"
    job: str


class Restore(Command, frozen=True):
    """End every budget, and have every node restored."""

    verb = "restore"
    force: bool


class Restored(Command, frozen=True):
    """Follows `Restore`, with the name and the GPUs of each host that was restored."""

    verb = "restored"
    hosts: list[tuple[str, list[str]]]
    forget: bool = False


class Doctor(Command, frozen=True):
    """Have every node examined."""

    verb = "doctor"


class Energy(Command, frozen=True):
    """Query the energy history. Times are in Unix seconds.

    `utc_offsets` is the client's zone: each time at which its offset changes, with the new offset.
    `level` asks for that level's limit, caps and draw over time too.
    """

    verb = "energy"
    since_s: float | None = None
    until_s: float | None = None
    by: str = "job"
    utc_offsets: list[tuple[float, int]] = []
    level: str | None = None


class Identify(Command, frozen=True):
    """Ask who started this coordinator."""

    verb = "identify"


_BY_VERB = {kind.verb: kind for kind in Command.__subclasses__()}


def as_request(command: Command) -> dict[str, Any]:
    fields = msgspec.structs.asdict(command)
    arguments = {key: value for key, value in fields.items() if value or key not in command.added}
    return {"protocol": PROTOCOL, "verb": command.verb, "arguments": arguments}


def from_request(request: dict[str, Any]) -> Command:
    """Raises `VersionError` for a request that this release cannot read."""
    if request.get("protocol") != PROTOCOL:
        raise VersionError(mismatch(request.get("protocol")))
    release = f"the coordinator runs raypower {raypower.__version__}"
    remedy = "upgrade it with `raypower up --replace`"
    verb = request.get("verb")
    if verb not in _BY_VERB:
        raise VersionError(f"{release}, and it knows no command {verb!r}; {remedy}")
    try:
        return msgspec.convert(request.get("arguments", {}), _BY_VERB[verb])
    except msgspec.ValidationError as error:
        raise VersionError(
            f"{release}, and cannot read this `{verb}` ({error}); if the client is newer, {remedy}"
        ) from None
