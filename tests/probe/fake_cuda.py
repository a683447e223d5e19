"""A model of one GPU's streams and events, in the shape of `torch.cuda`."""

import math
import threading


class FakeCuda:
    """Work is queued at `host_s`, and done in order. The test moves the host's time."""

    def __init__(self):
        self.host_s, self.capturing = 0.0, False
        self.compute, self.side = Stream(self), Stream(self)
        self.current = self.compute
        self.created = self.records = 0
        self.threads = set()

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return self.current

    def Event(self, enable_timing):
        self.created += 1
        return Event(self)

    def host_waits(self):
        """The loop's own synchronisation. The probe has no way to one."""
        self.host_s = max(self.host_s, self.compute.free_s)


class Stream:
    def __init__(self, cuda):
        self._cuda, self.free_s = cuda, 0.0

    def run(self, span_s, after_s=0.0):
        self.free_s = max(self.free_s, self._cuda.host_s, after_s) + span_s
        return self.free_s


class Event:
    def __init__(self, cuda):
        self._cuda, self._at_s = cuda, -math.inf

    def record(self, stream):
        assert not self._cuda.capturing, "an event was recorded into a graph"
        self._cuda.records += 1
        self._at_s = stream.run(0)

    def query(self):
        assert not self._cuda.capturing, "a query breaks a capture"
        self._cuda.threads.add(threading.current_thread())
        return self._at_s <= self._cuda.host_s

    def elapsed_time(self, later):
        assert self.query() and later.query() and self._at_s > -math.inf
        return (later._at_s - self._at_s) * 1e3
