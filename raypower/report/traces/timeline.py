"""One rank's trace, reduced to what ran on its GPU in each step."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raypower.report.traces.files import Arguments, Content, Distributed, Event

COMPUTE, COLLECTIVE, EXCHANGE, COPY = range(4)
_NO_ARGUMENTS = Arguments()
_ROW = np.dtype(
    [
        *((key, "f8") for key in ("start_us", "span_us", "bytes")),
        *((key, "i8") for key in ("kind", "name", "stream", "step")),
    ]
)


@dataclass(frozen=True, eq=False)
class Timeline:
    """`work` is in order of time, counted from `base_us`, and names its steps by their numbers.

    Its `name` and `stream` index a list of words that all ranks share.
    """

    path: Path
    rank: int | None
    world_size: int | None
    base_us: int
    work: Any


def reduce(path: Path, content: Content, words: dict[str, int]) -> Timeline:
    launches_us: dict[Any, float] = {}
    steps: dict[int, tuple[float, float]] = {}
    on_gpu: list[Event] = []
    for event in content.trace_events:
        if event.ts is None or event.dur is None or not isinstance(event.name, str):
            continue
        category = event.cat
        arguments = event.args or _NO_ARGUMENTS
        if _is_on_gpu(event, category, arguments):
            on_gpu.append(event)
        elif isinstance(arguments.correlation, int):
            launches_us.setdefault(arguments.correlation, event.ts)
        elif event.name.startswith("ProfilerStep#") and category != "gpu_user_annotation":
            number = int(re.sub(r"\D", "", event.name)[:9] or 0)
            # Where it is there twice, the host's is the earlier.
            steps[number] = min(steps.get(number, (np.inf, 0)), (event.ts, event.ts + event.dur))
    kinds: dict[str, int] = {}
    rows = []
    launched_us = []
    for event in on_gpu:
        arguments = event.args or _NO_ARGUMENTS
        name = event.name
        stream = str(event.tid if arguments.stream is None else arguments.stream)
        kind = kinds[name] if name in kinds else kinds.setdefault(name, _kind(name))
        size = arguments.bytes if isinstance(arguments.bytes, int | float) else np.nan
        ids = (words.setdefault(w, len(words)) for w in (name, stream.removeprefix("stream ")))
        rows.append((event.ts, event.dur, size, kind, *ids, 0))
        known = launches_us and isinstance(arguments.correlation, int)
        launched_us.append(launches_us.get(arguments.correlation, np.nan) if known else event.ts)
    work = np.array(rows, dtype=_ROW)
    if steps:
        work = _within(work, np.array(launched_us, dtype=float), steps)
    base_us = int(work["start_us"].min()) if len(work) else 0
    work["start_us"] -= base_us
    info = content.distributed_info or Distributed()
    return Timeline(
        path,
        info.rank,
        info.world_size,
        base_us + content.base_time_nanoseconds // 1000,
        work[np.argsort(work["start_us"], kind="stable")],
    )


def _is_on_gpu(event: Event, category: object, arguments: Arguments) -> bool:
    if category in ("kernel", "gpu_memcpy", "Kernel", "Memcpy"):
        return True
    has_stream = not category and (
        arguments.stream is not None or str(event.tid).startswith("stream")
    )
    return has_stream and not event.name.startswith(("Memset", "ProfilerStep#"))


def _kind(name: str) -> int:
    if name.startswith("Memcpy"):
        return COPY
    if not re.match(r"(void )?(nccl|rccl|msccl)", name):
        return COMPUTE
    # These do not end together on all ranks.
    return EXCHANGE if re.search("Send|Recv|Broadcast|_Reduce_", name) else COLLECTIVE


def _within(work: Any, launched_us: Any, steps: dict[int, tuple[float, float]]) -> Any:
    """A kernel belongs to the step that launched it, whenever it ran."""
    numbers = np.array(sorted(steps, key=steps.__getitem__))
    begin_us, end_us = np.array([steps[number] for number in numbers]).T
    place = np.maximum(np.searchsorted(begin_us, launched_us, side="right") - 1, 0)
    work["step"] = numbers[place]
    return work[(launched_us >= begin_us[place]) & (launched_us <= end_us[place])]
