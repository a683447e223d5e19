"""Prometheus gauges, through Ray. Each agent exports its own GPUs', to spare the coordinator."""

import hashlib
from collections.abc import Mapping
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge

_LONGEST_LABEL = 255
_DIGEST_LENGTH = 8
_PRINTABLE_ASCII = "".join(map(chr, range(32, 127)))


def as_label(text: str) -> str:
    """One label that is not short, printable ASCII makes Ray drop all of the process's gauges."""
    label = quote(text, safe=_PRINTABLE_ASCII, errors="backslashreplace")
    if len(label) <= _LONGEST_LABEL:
        return label
    digest = hashlib.sha256(label.encode()).hexdigest()[:_DIGEST_LENGTH]
    return label[: _LONGEST_LABEL - _DIGEST_LENGTH] + digest


class Gauges:
    def __init__(self, subject: str, tags: tuple[str, ...], meanings: Mapping[str, str]) -> None:
        self._tags = tags
        self._gauges = [
            Gauge(f"raypower_{subject}_{name}", meaning, tags) for name, meaning in meanings.items()
        ]

    def set(self, tags: tuple[str, ...], *values: float | None) -> None:
        labels = dict(zip(self._tags, map(as_label, tags), strict=True))
        for gauge, value in zip(self._gauges, values, strict=True):
            if value is not None:
                gauge.set(value, labels)


class Counters:
    """Prometheus counters that follow totals. While a total is below its highest, nothing rises."""

    def __init__(self, name: str, meaning: str, tags: tuple[str, ...]) -> None:
        self._tags = tags
        self._counter = Counter(f"raypower_{name}", meaning, tags)
        self._highest: dict[object, float] = {}

    def follow(self, totals: Mapping[object, tuple[tuple[str, ...], float]]) -> None:
        """Each total has a key of its own, and the tags of the series that it adds to."""
        self._highest = {key: self._highest.get(key, 0.0) for key in totals}
        for key, (tags, total) in totals.items():
            if total > self._highest[key]:
                labels = dict(zip(self._tags, map(as_label, tags), strict=True))
                self._counter.inc(total - self._highest[key], labels)
                self._highest[key] = total
