"""The names by which processes refer to owners, nodes, levels and devices.

They travel and are stored as text. Only this module knows how that text is put together.
"""

import re
from typing import NamedTuple

# The owner of a device that is held under an administrator's budget, for no job.
CLUSTER = "cluster"
# The owner that a report gives for a device that is held through another Ray node or client.
ANOTHER_CLIENT = "another client"

_SIMULATED = "+simulated"
_OWNER = re.compile(r"(?P<attempt>.*?)(?:#(?P<turn>[0-9]{1,9}))?", re.DOTALL)
_BOOT_DIGITS = 8
_NODE_DIGITS_SHOWN = 8


class NodeKey(NamedTuple):
    """A Ray node's real GPUs, or its simulated ones. Each kind has its own agent and keeper."""

    node_id: str
    is_simulated: bool = False

    @classmethod
    def parse(cls, text: str) -> "NodeKey":
        return cls(text.removesuffix(_SIMULATED), text.endswith(_SIMULATED))

    def __str__(self) -> str:
        return self.node_id + _SIMULATED if self.is_simulated else self.node_id


class Owner(NamedTuple):
    """The attempt of a job for which a device is held.

    A job that asks for control afresh has a new `turn`, to which no earlier refusal applies.
    """

    attempt: str
    turn: int

    @classmethod
    def parse(cls, text: str) -> "Owner | None":
        """None for `CLUSTER` and `ANOTHER_CLIENT`, which are no job."""
        parts = _OWNER.fullmatch(text)
        if parts is None or text in (CLUSTER, ANOTHER_CLIENT):
            return None
        return cls(parts["attempt"], int(parts["turn"] or 0))

    @property
    def job_id(self) -> str:
        return self.attempt.partition("/")[0]

    def __str__(self) -> str:
        return f"{self.attempt}#{self.turn}"


class LevelName(NamedTuple):
    """A level as users write it: `cluster`, `group:NAME`, `node:NAME` or `job:NAME`."""

    kind: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "LevelName":
        kind, _, name = text.partition(":")
        return cls(kind, name)

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind


def attempt_id(job_id: str, suffix: str) -> str:
    """`suffix` tells one attempt of the job from the next."""
    return f"{job_id}/{suffix}"


def loan_id(node_key: str) -> str:
    """A node's CPUs count as one device, whose cap is minus the watts that they lend."""
    return f"cpus@{node_key}"


def short_boot(boot_id: str) -> str:
    return boot_id[:_BOOT_DIGITS]


def node_label(node_key: str, host: str) -> str:
    """A node, as messages name it."""
    return f"node {node_key[:_NODE_DIGITS_SHOWN]} ({host})"
