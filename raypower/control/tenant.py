"""A controller as the budget tree needs it: one that states its demand and takes its shares."""

from collections.abc import Mapping, Sequence

import numpy as np

from raypower.control.bounds import Bounds
from raypower.control.controller import Controller
from raypower.control.limits import Limit, Places
from raypower.control.tree import Demand
from raypower.control.values import Floats


class TenantController(Controller):
    @property
    def bounds(self) -> Bounds:
        return self._bounds

    @property
    def tuned_w(self) -> Floats:
        """The caps wanted outside the baseline's blocks."""
        return self._tuned_w

    @property
    def baseline_w(self) -> Floats:
        return self._baseline.caps_w

    def resume(self, caps_w: Floats) -> None:
        """Go on from caps that an earlier controller found."""
        fitted_w = self._bounds.fit(caps_w)
        if np.abs(fitted_w - self._baseline.caps_w).max() >= 1:
            self._tuned_w, self._has_moved = fitted_w, True
            self._policy.resume()

    def set_shares(self, shares: Sequence[Limit]) -> None:
        self._bind(self._config, self._outside._replace(shares=shares))

    def pin(self, pinned_w: Mapping[int, float]) -> None:
        """These GPUs' caps are another writer's."""
        if pinned_w != self._outside.pinned_w:
            self._bind(self._config, self._outside._replace(pinned_w=pinned_w))

    def demand(self, places: Places) -> Demand:
        """`places` are those of its GPUs in the tree."""
        own = Bounds(self._config, self._gpus, self._outside._replace(shares=()))
        untuned_w = own.fit(self._found_w)
        # gpu-red keeps room for its baseline: a share that followed its caps would ratchet down.
        wish_w = None if self._config.mode == "gpu-red" else self._policy.wish_w(own)
        return Demand(
            gpus=places,
            floor_w=own.floor_w,
            wish_w=untuned_w if wish_w is None else wish_w,
            most_w=np.maximum(own.fit(own.ceiling_w), 0 if wish_w is None else wish_w),
            priority=self._config.priority,
            guaranteed_w=self._config.min_budget_w or 0.0,
        )
