"""The names by which processes refer to owners, nodes and devices."""

# The owner of a device that is held under an administrator's budget, for no job.
CLUSTER = "cluster"
# The owner that a report gives for a device that is held through another Ray node or client.
ANOTHER_CLIENT = "another client"
# The key of a node's simulated GPUs, which have an agent and a keeper of their own.
SIMULATED = "+simulated"


def loan_id(node: str) -> str:
    """A node's CPUs count as one device, whose cap is minus the watts that they lend."""
    return f"cpus@{node}"


_BOOT_DIGITS = 8


def short_boot(boot_id: str) -> str:
    return boot_id[:_BOOT_DIGITS]
