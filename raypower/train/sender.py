"""Sends a worker's steps to its agent, from a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable

from raypower.actors import cause_of
from raypower.protocol.messages import Batch, Receipt, Step, Verdict, Worker

_QUEUE_STEPS = 1024
_PERIOD_S = 0.5
_HURRIED_PERIOD_S = 0.05


class Sender:
    """`put` never blocks. When the agent falls behind or is dead, the oldest steps are lost."""

    def __init__(self, worker: Worker, post: Callable[[Batch], Receipt]) -> None:
        self.problem: str | None = None
        # Why the latest batch was not delivered.
        self.failure: str | None = None
        self._worker = worker
        self._post = post
        self._steps: deque[Step] = deque(maxlen=_QUEUE_STEPS)
        self._verdict: Verdict | None = None
        self._decided = threading.Event()
        self._ended = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raypower-sender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, step: Step) -> None:
        self._steps.append(step)

    def give_up(self, problem: str) -> None:
        """Tell the coordinator that this job must only observe, and why."""
        self.problem = self.problem or problem

    def wait_for_verdict(self, timeout_s: float) -> Verdict | None:
        self._decided.wait(timeout_s)
        return self._verdict

    def close(self, timeout_s: float) -> None:
        """Send what is left, and wait a bounded time for the cap to be restored."""
        self._ended.set()
        self._thread.join(timeout_s)
        self._stopped.set()

    def _run(self) -> None:
        while not self._send().done and not self._stopped.wait(_HURRIED_PERIOD_S):
            if self._decided.is_set() or self.failure:
                self._ended.wait(_PERIOD_S - _HURRIED_PERIOD_S)

    def _send(self) -> Receipt:
        ended = self._ended.is_set()
        steps = [self._steps.popleft() for _ in range(len(self._steps))]
        try:
            receipt = self._post(
                Batch(worker=self._worker, steps=steps, problem=self.problem, ended=ended)
            )
        except Exception as error:
            self.failure = cause_of(error)
            return Receipt()
        self.failure = None
        if receipt.verdict:
            self._verdict = receipt.verdict
            self._decided.set()
        return receipt
