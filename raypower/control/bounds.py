"""What a job's caps may be: a floor and a ceiling for each GPU, and budgets for their sums."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypower.config import Config, ConfigError
from raypower.control.values import Floats, Gpu

_HALVINGS = 18


class Limit(NamedTuple):
    """A budget for some GPUs, by their places in the job. Two limits nest, or share no GPU."""

    gpus: Sequence[int]
    limit_w: float


class _Level(NamedTuple):
    """Limits that share no GPU. The last group has no limit, and takes the GPUs left over."""

    group: NDArray[np.intp]
    limit_w: Floats

    def sums_w(self, caps_w: Floats) -> Floats:
        return np.asarray(np.bincount(self.group, caps_w, len(self.limit_w)), dtype=float)


class Bounds:
    """Bounds that some caps can meet. Settings that none can meet raise `ConfigError`.

    `credit_w` has, by node, the watts that its CPUs lend on top of its budget and the job's.
    `limits` are further budgets, such as the job's shares of its racks'.
    """

    def __init__(
        self,
        config: Config,
        gpus: Sequence[Gpu],
        credit_w: Mapping[str, float] | None = None,
        limits: Sequence[Limit] = (),
    ) -> None:
        found_w = np.array([gpu.cap_w for gpu in gpus], dtype=float)
        self.floor_w: Floats = np.maximum([gpu.min_w for gpu in gpus], config.min_cap_w or 0.0)
        self.ceiling_w: Floats = np.minimum([gpu.max_w for gpu in gpus], config.max_cap_w or np.inf)
        if config.mode == "gpu-red":
            self.ceiling_w = np.minimum(self.ceiling_w, found_w)

        self.nodes: dict[str, list[int]] = {}
        for index, gpu in enumerate(gpus):
            self.nodes.setdefault(gpu.node, []).append(index)

        self._check_ranges(config, gpus)
        _check_budget("budget_w", config.budget_w, self.floor_w)
        for members in self.nodes.values():
            _check_budget("node_budget_w", config.node_budget_w, self.floor_w[members])

        credit_w = credit_w or {}
        self._check_credit(credit_w)
        # Empty if the nodes have no budgets.
        self.node_budgets_w = {
            node: config.node_budget_w + credit_w.get(node, 0.0)
            for node in self.nodes
            if config.node_budget_w
        }

        # The most that the ceilings and the nodes' budgets leave room for.
        self.room_w = sum(
            min(float(self.ceiling_w[members].sum()), self.node_budgets_w.get(node, np.inf))
            for node, members in self.nodes.items()
        )
        if config.budget_w:
            self.budget_w = config.budget_w + sum(credit_w.values())
        elif config.node_budget_w:
            self.budget_w = self.room_w
        else:
            as_found_w = float(np.clip(found_w, self.floor_w, self.ceiling_w).sum())
            self.budget_w = as_found_w + sum(credit_w.values())

        own = [Limit(self.nodes[node], limit_w) for node, limit_w in self.node_budgets_w.items()]
        # Innermost first.
        self._limits = sorted(
            [*own, *limits, Limit(range(len(gpus)), self.budget_w)], key=lambda x: len(x.gpus)
        )
        self._levels = _levels(self._limits, len(gpus))

    def fit(self, caps_w: Floats) -> Floats:
        """The caps within every bound. A budget that is exceeded takes equally from its GPUs."""
        fitted_w = np.clip(caps_w, self.floor_w, self.ceiling_w)
        for gpus, limit_w in self._limits:
            members = np.asarray(gpus)
            fitted_w[members] = _shed(fitted_w[members], self.floor_w[members], limit_w)
        return fitted_w

    def fill(self, caps_at_w: Callable[[Floats], Floats], best: float, worst: float) -> Floats:
        """The caps for the best pace that each GPU's budgets allow.

        `caps_at_w` gives the caps that a pace for each GPU would take, which fall as it rises.
        The GPUs that one budget holds back get the same pace. Caps that fit no budget even at the
        `worst` pace are left for `fit`.
        """
        pace = np.full(len(self.floor_w), best)
        for level in self._levels:
            if (level.sums_w(caps_at_w(pace)) <= level.limit_w).all():
                continue
            low, high = np.full((2, len(level.limit_w)), [[best], [worst]])
            for _ in range(_HALVINGS):
                middle = (low + high) / 2
                fits = (
                    level.sums_w(caps_at_w(np.maximum(pace, middle[level.group]))) <= level.limit_w
                )
                low, high = np.where(fits, low, middle), np.where(fits, middle, high)
            pace = np.maximum(pace, np.where(low == best, best, high)[level.group])
        return caps_at_w(pace)

    def _check_credit(self, credit_w: Mapping[str, float]) -> None:
        for node, watts in credit_w.items():
            if node not in self.nodes:
                raise ConfigError(f"node {node!r} has a credit, and none of the job's GPUs")
            if not 0 <= watts < np.inf:
                raise ConfigError(f"node {node!r} has a credit of {watts} W; it must be 0 or more")

    def _check_ranges(self, config: Config, gpus: Sequence[Gpu]) -> None:
        for gpu, floor_w, ceiling_w in zip(gpus, self.floor_w, self.ceiling_w, strict=True):
            if floor_w <= ceiling_w:
                continue
            if floor_w == config.min_cap_w:
                raise ConfigError(
                    f"min_cap_w={floor_w:g} is above the {ceiling_w:g} W ceiling of GPU {gpu.id}; "
                    "lower it"
                )
            if ceiling_w == config.max_cap_w:
                raise ConfigError(
                    f"max_cap_w={ceiling_w:g} is below the {floor_w:g} W floor of GPU {gpu.id}; "
                    "raise it"
                )
            raise ConfigError(
                f"GPU {gpu.id} was found at {ceiling_w:g} W, below its {floor_w:g} W floor, "
                "and gpu-red raises no cap"
            )


def _levels(limits: Sequence[Limit], count: int) -> list[_Level]:
    """Puts each limit one level above the highest of those inside it."""
    depth = np.zeros(count, dtype=int)
    by_depth: dict[int, list[Limit]] = {}
    for limit in limits:
        members = np.asarray(limit.gpus)
        depth[members] = own = int(depth[members].max()) + 1
        by_depth.setdefault(own, []).append(limit)
    levels = []
    for _, peers in sorted(by_depth.items()):
        group = np.full(count, len(peers))
        for number, limit in enumerate(peers):
            group[np.asarray(limit.gpus)] = number
        levels.append(_Level(group, np.array([*(limit.limit_w for limit in peers), np.inf])))
    return levels


def _check_budget(key: str, budget_w: float | None, floor_w: Floats) -> None:
    if budget_w is None or budget_w >= floor_w.sum():
        return
    if len(floor_w) == 1:
        raise ConfigError(f"{key}={budget_w:g} is below one GPU's {floor_w[0]:g} W floor; raise it")
    floors = f"{floor_w[0]:g} W floor" if np.ptp(floor_w) == 0 else "floors"
    raise ConfigError(
        f"{key}={budget_w:g} is below the {floor_w.sum():g} W that {len(floor_w)} GPUs need at "
        f"their {floors}; raise it or use fewer GPUs"
    )


def _shed(caps_w: Floats, floor_w: Floats, budget_w: float) -> Floats:
    """Take the same from every cap, stopping each at its floor, until the sum fits."""
    excess_w = caps_w.sum() - budget_w
    if excess_w <= 0:
        return caps_w
    # Were the k GPUs with least to spare at their floors, the rest would each give shares_w[k].
    # Every wrong k gives too small a share, so the largest is the answer.
    spare_w = np.sort(caps_w - floor_w)
    shares_w = (excess_w - (np.cumsum(spare_w) - spare_w)) / np.arange(len(caps_w), 0, -1)
    cut_w = shares_w.max()
    shed_w: Floats = np.maximum(caps_w - cut_w, floor_w)
    if shed_w.sum() > budget_w:  # by a rounding error
        shed_w = np.maximum(shed_w - 1e-9, floor_w)
    return shed_w
