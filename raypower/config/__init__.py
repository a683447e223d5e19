"""Validated settings, for a job and for a cluster. docs/settings.md explains each."""

from raypower.config.base import ConfigError, given, with_changes
from raypower.config.cluster import Allowance, ClusterConfig
from raypower.config.job import Aggregate, Config, Mode

__all__ = [
    "Aggregate",
    "Allowance",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "Mode",
    "given",
    "with_changes",
]
