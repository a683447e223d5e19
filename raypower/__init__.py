"""Per-GPU power caps for Ray Train.

Names load on first use, so that the keeper and the CLI's help need neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypower.cluster.client import state
    from raypower.config import Config, ConfigError
    from raypower.train.attach import attach

__version__ = "0.1.0"
__all__ = ["Config", "ConfigError", "attach", "state"]

_HOMES = {
    "Config": "raypower.config",
    "ConfigError": "raypower.config",
    "attach": "raypower.train.attach",
    "state": "raypower.cluster.client",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypower' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
