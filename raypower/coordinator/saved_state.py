"""The coordinator's copy of what it has saved, and what it does when saving fails."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from raypower.config import ClusterConfig, ConfigError
from raypower.coordinator.store import Saved, Store
from raypower.coordinator.tenants.training.warm_starts import WarmStarts


class SavedState:
    """The `fields` that its methods take are those of `Saved`.

    `watched` and `warm_starts` change too often to wait for the disk. They are changed in place,
    and saved with the next change or at the next `catch_up`. So is the ledger's epoch.
    """

    def __init__(self, store: Store, read_epoch: Callable[[], int]) -> None:
        self._store = store
        self._read_epoch = read_epoch
        # Why the disk does not have the latest state, if it does not.
        self.trouble: str | None = None
        # Why the saved file cannot be used. It is then never written.
        self.unreadable: str | None = None
        # Whether the disk still has budgets that have ended.
        self._has_stale_file = False
        try:
            self.saved = store.load()
            ClusterConfig(**self.saved.cluster)
        except ConfigError as error:
            self.saved = Saved()
            self.unreadable = str(error)
        # Nodes whose keepers held a job's GPUs when they were last heard.
        self.watched = dict(self.saved.watched)
        self.warm_starts = WarmStarts(self.saved.warm_starts)

    @property
    def unsaved_risk(self) -> str | None:
        """What would go wrong if this coordinator ended before it could save."""
        if self._has_stale_file:
            return "the next one would take the ended budgets up again"
        if self.trouble and self.saved.departed:
            return "the next one would not know of the hosts that are still to be restored"
        return None

    def save(self, **fields: Any) -> None:
        """Nothing changes unless it is durable. Raises `ConfigError` with why it is not."""
        if self.unreadable:
            raise ConfigError(self.unreadable)
        saved = replace(self._up_to_date(), **fields)
        try:
            self._store.save(saved)
        except OSError as error:
            raise ConfigError(f"nothing changed, as it could not be saved: {error}") from None
        self.saved = saved
        self.trouble = None
        self._has_stale_file = False

    def try_to_save(self, **fields: Any) -> bool:
        """Returns whether it saved them. If not, nothing changes, and `trouble` says why."""
        try:
            self.save(**fields)
        except ConfigError:
            self.trouble = self.unreadable or "the coordinator cannot write its state folder"
        return self.trouble is None

    def insist(self, **fields: Any) -> None:
        """For what must hold even if it cannot be saved now. `catch_up` then tries again."""
        if not self.try_to_save(**fields):
            self.saved = replace(self.saved, **fields)

    def insist_or_erase(self, **fields: Any) -> None:
        """For the end of the budgets, where no file is better than the old one."""
        self.insist(**fields)
        if self.trouble:
            self._has_stale_file = True
            with suppress(OSError):
                self._store.erase()
                self._has_stale_file = False
            # Erasing it may have made the room.
            self.try_to_save()

    def catch_up(self) -> None:
        if self._up_to_date() != self.saved or not self._store.is_current:
            self.try_to_save()

    def _up_to_date(self) -> Saved:
        return replace(
            self.saved,
            epoch=self._read_epoch(),
            warm_starts=self.warm_starts.as_saved(),
            watched=dict(self.watched),
        )
