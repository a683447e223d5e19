"""A synchronous job on modelled GPUs, on a virtual clock."""

import numpy as np

from raypower.control.values import Floats, Gpu, Sample
from raypower.sim.gpu import MAX_CAP_W, MIN_CAP_W, WAITING_W, GpuModel

_WORK_S = 0.5
_COLLECTIVE_S = 0.01
_MARK_SHARES = np.linspace(0, 1, 8)


class SimulatedCluster:
    """Every GPU does the same work in a step, then waits for the last. Seeded, so repeatable."""

    def __init__(
        self, nodes: int, gpus_per_node: int, *, jitter: float = 0.0, seed: int = 0
    ) -> None:
        places = [(node, slot) for node in range(nodes) for slot in range(gpus_per_node)]
        self.gpus = [
            Gpu(id=f"n{n}g{s}", node=f"n{n}", min_w=MIN_CAP_W, max_w=MAX_CAP_W, cap_w=MAX_CAP_W)
            for n, s in places
        ]
        self._models = [GpuModel.at(node, slot) for node, slot in places]
        self._temps_c = [model.inlet_c for model in self._models]
        self._jitter = jitter
        self._random = np.random.default_rng(seed)
        self._step = 0

    def step(self, caps_w: Floats) -> Sample:
        """Run one step under these caps."""
        states = list(zip(self._models, caps_w, self._temps_c, strict=True))
        compute_s = np.array([model.compute_s(_WORK_S, cap, temp) for model, cap, temp in states])
        compute_s *= self._random.lognormal(0, self._jitter, len(states))
        step_s = float(compute_s.max()) + _COLLECTIVE_S
        power_w = WAITING_W + (caps_w - WAITING_W) * compute_s / step_s
        self._temps_c = [
            model.temp_after_c(temp_c, draw_w, step_s)
            for (model, _, temp_c), draw_w in zip(states, power_w, strict=True)
        ]
        self._step += 1
        return Sample(
            step=self._step,
            step_s=step_s,
            marks_s=np.outer(compute_s, _MARK_SHARES),
            cap_w=caps_w.copy(),
            power_w=power_w,
            clock_mhz=np.array([model.clock_mhz(cap, temp) for model, cap, temp in states]),
            temp_c=np.array(self._temps_c),
        )
