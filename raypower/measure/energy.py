"""A job's energy, from its GPUs' draw over time, whether or not its steps are seen."""

# A node that is silent for longer than this is not taken to have gone on drawing.
_LONGEST_GAP_S = 60.0


class EnergyMeter:
    """A missing reading is filled with the GPU's last, or if it has none, with the others' mean."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # By rank: its last known draw, and when it was last heard.
        self._draws: dict[int, tuple[float, float]] = {}
        self._energy_j = 0.0
        self._heard: set[int] = set()

    @property
    def unread(self) -> int:
        """How many GPUs have given no reading at all, while others have."""
        return len(self._heard) - len(self._draws) if self._draws else 0

    def see(self, rank: int, power_w: float | None, now_s: float) -> None:
        self._heard.add(rank)
        last_w, last_s = self._draws.get(rank, (None, now_s))
        draw_w = last_w if power_w is None else power_w
        if draw_w is None:
            return
        self._draws[rank] = (draw_w, now_s)
        self._energy_j += draw_w * min(now_s - last_s, _LONGEST_GAP_S)

    def take_j(self) -> float:
        """The energy since the last call. It is held back until every rank has been heard."""
        if len(self._heard) < self._ranks or not self._draws:
            return 0.0
        energy_j = self._energy_j * self._ranks / len(self._draws)
        self._energy_j = 0.0
        return energy_j
