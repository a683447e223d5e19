"""Why the budget tree cannot lower a GPU's cap."""

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    """Each value completes a sentence that begins with a number of GPUs."""

    AT_FLOOR = "are at their floors"
    SILENT_NODE = "are on {}, which does not answer"
    RESTORED_NODE = "are on {}, which `restore` took out; run `raypower up` again"
    NOT_OPTED_IN = "have no raypower job in control, and their nodes are not in cap_others_on"
    NOT_YET_HELD = "are about to be capped"
    REFUSED = "cannot be capped: {}"
    UNREAD = "cannot be read, and count at their highest caps, on {}"
    OTHER_WRITER = "were changed by another writer; `raypower up` takes the idle ones back"
    HELD_BY_JOB = "are held by a job that is paused, starting or silent"


class Stuck(NamedTuple):
    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return self.cause.value.format(self.detail)
