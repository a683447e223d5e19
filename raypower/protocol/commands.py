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
    level: str
    watts: Any
    wall: Any = False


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
    """Query the energy history. Times are in Unix seconds."""

    verb = "energy"
    since_s: float | None = None
    until_s: float | None = None
    by: str = "job"


class Identify(Command, frozen=True):
    """Ask who started this coordinator."""

    verb = "identify"


_BY_VERB = {kind.verb: kind for kind in Command.__subclasses__()}


def as_request(command: Command) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(command)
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
