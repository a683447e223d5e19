"""The caps that jobs have learned, kept for when they run again."""

import hashlib
from collections.abc import Mapping

from raypower.config import Config
from raypower.coordinator.store import WarmStart

_KEPT = 16
# These have no bearing on where a job's caps settle.
_INCIDENTAL_SETTINGS = {"name", "team", "require_control", "warmup_steps", "prove", "proof_block_s"}


class WarmStarts:
    """Learned caps apply only to a job of the same name, under the same settings."""

    def __init__(self, saved: Mapping[str, WarmStart]) -> None:
        self._by_key = dict(saved)

    def find(self, job_name: str, config: Config) -> WarmStart | None:
        return self._by_key.get(_key(job_name, config))

    def keep(self, job_name: str, config: Config, warm_start: WarmStart) -> None:
        key = _key(job_name, config)
        # It goes last, as the first are the first to be dropped.
        self._by_key.pop(key, None)
        self._by_key[key] = warm_start
        for old in list(self._by_key)[:-_KEPT]:
            del self._by_key[old]

    def as_saved(self) -> dict[str, WarmStart]:
        return dict(self._by_key)


def _key(job_name: str, config: Config) -> str:
    settings = config.model_dump_json(exclude=_INCIDENTAL_SETTINGS)
    return f"{job_name} ({hashlib.sha256(settings.encode()).hexdigest()[:12]})"
