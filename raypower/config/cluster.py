"""An administrator's settings, for `raypower up`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from raypower.config.base import ConfigError, Count, Devices, Limit, Seconds, Settings


def _names(value: object) -> object:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if not isinstance(names, list):
        return names
    return ["all" if str(name).lower() == "all" else name for name in names]


_LEAST_W = 100.0
_Names = Annotated[list[str], BeforeValidator(_names)]


class Allowance(Settings):
    """One level's limit: in GPU watts, or in watts at the wall. With neither, it has none."""

    budget_w: Limit = None
    wall_w: Limit = None

    def _check(self) -> None:
        if self.budget_w and self.wall_w:
            raise ConfigError("budget_w and wall_w are two ways to give one limit; keep one")
        if (limit_w := self.budget_w or self.wall_w) and limit_w < _LEAST_W:
            raise ConfigError(
                f"{limit_w:g} W would not run one GPU; for kilowatts, write {limit_w:g} kW"
            )


class ClusterConfig(Allowance):
    """The cluster's own limit, and those of the levels under it."""

    groups: dict[str, Allowance] = {}
    group_label: Annotated[str, Field(min_length=1)] = "rack"
    every_node: Allowance = Allowance()
    nodes: dict[str, Allowance] = {}
    node_overhead_w: Limit = None
    cap_others_on: _Names = []
    others_min_cap_w: Limit = None
    forget_after_s: Seconds = 60.0
    state_dir: str | None = None
    devices: Devices = "auto"
    simulated_gpus: Annotated[Count, Field(ge=1, le=64)] = 2

    def _check(self) -> None:
        super()._check()
        levels = (self, self.every_node, *self.groups.values(), *self.nodes.values())
        if self.node_overhead_w is None and any(level.wall_w for level in levels):
            raise ConfigError(
                "wall_w needs node_overhead_w: what one node draws at the wall besides its GPUs"
            )
        if self.state_dir and not self.state_dir.startswith("/"):
            raise ConfigError(
                f"state_dir={self.state_dir!r} should be an absolute path on the head node"
            )
