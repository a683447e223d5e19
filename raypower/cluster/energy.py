"""A job's energy, from its GPUs' draw over time, whether or not its steps are seen."""

# A node that is silent for longer than this is not taken to have gone on drawing.
_LONGEST_GAP_S = 60.0


class EnergyMeter:
    """A reading that is missing is filled with the GPU's last."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # By rank: its last known draw, and when it was last heard.
        self._draws: dict[int, tuple[float, float]] = {}
        self._energy_j = 0.0

    def see(self, rank: int, power_w: float | None, now_s: float) -> None:
        last_w, last_s = self._draws.get(rank, (None, now_s))
        draw_w = last_w if power_w is None else power_w
        if draw_w is None:
            return
        self._draws[rank] = (draw_w, now_s)
        self._energy_j += draw_w * min(now_s - last_s, _LONGEST_GAP_S)

    def take_j(self) -> float:
        """The energy since the last call. It is held back while any GPU's draw is unknown."""
        if len(self._draws) < self._ranks:
            return 0.0
        energy_j = self._energy_j
        self._energy_j = 0.0
        return energy_j
