"""Compares the ranks' timelines: their leads, the straggler, and the likely cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raypower.arrays import Floats
from raypower.report.fields import Fields
from raypower.report.traces import files
from raypower.report.traces.files import TraceError
from raypower.report.traces.timeline import COLLECTIVE, COMPUTE, COPY, Timeline, reduce

# Ranks leave a collective within 0.3 ms of each other. A larger gap is between their clocks.
_SAME_CLOCK_US = 500.0
_AT_ONCE_US = 1000.0
_SLOW = 0.015
_LATE = 0.02
_ALIKE = 0.8
_CLEAR = 0.1


@dataclass(frozen=True, eq=False)
class Analysis:
    """`result` is plain values. `leads_s` has each rank's lead at each kernel of one step."""

    result: Fields
    leads_s: list[tuple[int, list[float]]]


def analyze(paths: Sequence[Path], most_bytes: int = files.MOST_BYTES) -> Analysis:
    words: dict[str, int] = {}
    ranks = _ranked([reduce(p, files.load(p, most_bytes), words) for p in files.find(paths)])
    names = list(words)
    rows = {rank: _describe(rank, line, names) for rank, line in ranks.items()}
    busy = {rank: line for rank, line in ranks.items() if rows[rank]["kernels"]}
    notes = [f"{line.path}: it has no compute kernel" for r, line in ranks.items() if r not in busy]
    result: Fields = {"ranks": list(rows.values()), "straggler": None, "cause": "unknown"}
    result |= {"confidence": "low", "matched_kernels": 0, "evidence": None, "notes": notes}
    if len(busy) < 2:
        notes.append("a lead needs the traces of at least two ranks")
        return Analysis(result, [])
    lines = _on_common_steps(list(busy.values()))
    matched = _match(lines, COMPUTE)
    if not matched.shape[1]:
        notes.append("the ranks have no kernel in common, so they did not run the same step")
        return Analysis(result, [])
    start_us = matched["start_us"] + _offsets_us(lines, notes)[:, None]
    lead_us = start_us.max(axis=0) - start_us
    steps = np.unique(matched["step"][0])
    lead_s = lead_us.sum(axis=1) / len(steps) / 1e6
    for rank, own_s in zip(busy, lead_s.tolist(), strict=True):
        rows[rank]["lead_s"] = own_s
    last = int(lead_s.argmin())
    numbers = list(busy)
    cause, evidence = _cause(last, lines, matched, start_us)
    doubts = _doubts(lines, matched, lead_s)
    notes += doubts
    result |= {
        "straggler": numbers[last] if np.ptp(lead_s) else None,
        "cause": cause,
        "confidence": "low" if doubts or cause == "unknown" else "high",
        "matched_kernels": matched.shape[1],
        "evidence": evidence,
    }
    shown = np.flatnonzero(matched["step"][0] == steps[-1])
    shown = shown[np.argsort(start_us[last, shown])]
    return Analysis(
        result, [(numbers[i], (lead_us[i, shown] / 1e6).tolist()) for i in lead_s.argsort()]
    )


def _ranked(lines: list[Timeline]) -> dict[int, Timeline]:
    """A file that states no rank has the one in its name, or else the lowest that is free."""
    ranks: dict[int, Timeline] = {}
    nameless = []
    for line in lines:
        named = re.search(r"(?:rank|worker)[-_]?(\d{1,6})(?!\d)", line.path.name)
        rank = line.rank if line.rank is not None else int(named[1]) if named else None
        if rank is None:
            nameless.append(line)
        elif rank in ranks:
            raise TraceError(
                f"{line.path}: it is for rank {rank}, as is {ranks[rank].path}; give one of them"
            )
        else:
            ranks[rank] = line
    free = (rank for rank in range(len(lines)) if rank not in ranks)
    return dict(sorted((ranks | dict(zip(free, nameless, strict=False))).items()))


def _describe(rank: int, line: Timeline, names: list[str]) -> Fields:
    work = line.work
    compute = work[work["kind"] == COMPUTE]
    copies = work[work["kind"] == COPY]
    steps = max(1, len(np.unique(work["step"])))
    compute_us = float(compute["span_us"].sum())
    ways = np.array([names[name][7:11] for name in copies["name"].tolist()], dtype=str)
    gap_us = copies["start_us"][1:] - (copies["start_us"] + copies["span_us"])[:-1]
    repeated = (ways[:-1] == "HtoD") & (ways[1:] == "DtoD") & (np.diff(copies["bytes"]) == 0)
    repeated &= gap_us < _AT_ONCE_US
    return {
        "rank": rank,
        "file": str(line.path),
        "lead_s": None,
        "kernels": len(compute),
        "compute_s": compute_us / steps / 1e6,
        "overlap": float(_overlap_us(compute, work).sum()) / compute_us if compute_us else None,
        "copy_s": float(copies["span_us"].sum()) / steps / 1e6,
        "repeated_copies": int(repeated.sum()),
        "repeated_bytes": int(copies["bytes"][1:][repeated].sum()),
    }


def _overlap_us(kernels: Any, work: Any) -> Floats:
    """For each kernel, how long it ran beside a collective."""
    talk = work[(work["kind"] != COMPUTE) & (work["kind"] != COPY)]
    if not len(talk):
        return np.zeros(len(kernels))
    end_us = np.maximum.accumulate(talk["start_us"] + talk["span_us"])
    begin_us = np.maximum(talk["start_us"], np.concatenate([[-np.inf], end_us[:-1]]))
    total_us = np.cumsum(end_us - begin_us)
    times_us = np.column_stack([begin_us, end_us]).ravel()
    so_far_us = np.column_stack([total_us - (end_us - begin_us), total_us]).ravel()
    ends = (kernels["start_us"], kernels["start_us"] + kernels["span_us"])
    before_us, after_us = (np.interp(at_us, times_us, so_far_us) for at_us in ends)
    return np.asarray(after_us - before_us)


def _on_common_steps(lines: list[Timeline]) -> list[Timeline]:
    common = set.intersection(*(set(np.unique(line.work["step"]).tolist()) for line in lines))
    return [
        replace(line, work=line.work[np.isin(line.work["step"], list(common))]) for line in lines
    ]


def _match(lines: list[Timeline], kind: int) -> Any:
    """`[rank, kernel]`. Kernels pair by order within a step, stream and name, if counts agree."""
    own = [line.work[line.work["kind"] == kind] for line in lines]
    everyone = np.concatenate(own)
    key = np.zeros(len(everyone), dtype=np.int64)
    for column in ("step", "stream", "name"):
        values, places = np.unique(everyone[column], return_inverse=True)
        key = key * len(values) + places
    keys, group = np.unique(key, return_inverse=True)
    groups = np.split(group, np.cumsum([len(work) for work in own])[:-1])
    counts = np.array([np.bincount(g, minlength=len(keys)) for g in groups])
    agreed = (counts == counts[0]).all(axis=0)
    return np.stack(
        [
            w[agreed[g]][np.argsort(g[agreed[g]], kind="stable")]
            for w, g in zip(own, groups, strict=True)
        ]
    )


def _offsets_us(lines: list[Timeline], notes: list[str]) -> Floats:
    """What to add to each rank's times, to put them on one clock."""
    offsets_us = np.array([line.base_us - lines[0].base_us for line in lines], dtype=float)
    together = _match(lines, COLLECTIVE)
    if not together.shape[1]:
        notes.append("no collective is common to all ranks, so their clocks are taken to agree")
        return offsets_us
    end_us = together["start_us"] + together["span_us"] + offsets_us[:, None]
    skew_us = np.median(end_us - end_us[0], axis=1)
    if np.ptp(skew_us) <= _SAME_CLOCK_US:
        return offsets_us
    notes.append(
        f"the ranks' clocks were up to {np.ptp(skew_us) / 1e3:.1f} ms apart, and are aligned"
    )
    return np.asarray(offsets_us - skew_us)


def _cause(last: int, lines: list[Timeline], matched: Any, start_us: Floats) -> tuple[str, str]:
    others = np.arange(len(lines)) != last
    steps = [matched["step"][0] == step for step in np.unique(matched["step"][0])]
    first_us = np.array([start_us[:, step].min(axis=1) for step in steps])
    late_us = float(np.mean(first_us[:, last] - np.median(first_us[:, others], axis=1)))
    busy_us = np.array([line.work["span_us"][line.work["kind"] == COMPUTE].sum() for line in lines])
    usual_us = float(np.median(busy_us[others])) / len(steps)
    extra_us = busy_us[last] / len(steps) - usual_us
    # An open collective slows the kernels beside it, and leaders' stay open longer.
    alone = np.all(
        [_overlap_us(m, line.work) == 0 for m, line in zip(matched, lines, strict=True)], axis=0
    )
    spans_us = matched["span_us"][:, alone] if alone.sum() >= 10 else matched["span_us"]
    typical_us = np.median(spans_us[others], axis=0)
    # More work lengthens some kernels, and a lower clock all of them.
    long = typical_us >= np.median(typical_us)
    slow = float(np.median(spans_us[last, long] / np.maximum(typical_us[long], 1e-3))) - 1
    evidence = (
        f"against the other ranks' median, its first kernel starts {late_us / 1e3:+.1f} "
        "ms, a typical "
        f"kernel takes {slow:+.1%}, and all its kernels together {extra_us / 1e3:+.1f} ms"
    )
    if late_us > max(extra_us, slow * usual_us, _LATE * usual_us):
        return "host", evidence
    if slow > _SLOW:
        return "gpu", evidence
    return ("work" if extra_us > _SLOW * usual_us else "unknown"), evidence


def _doubts(lines: list[Timeline], matched: Any, lead_s: Floats) -> list[str]:
    doubts = []
    most = max(int((line.work["kind"] == COMPUTE).sum()) for line in lines)
    if matched.shape[1] < _ALIKE * most:
        doubts.append(f"only {matched.shape[1]} of {most} kernels match: the ranks run unlike work")
    least_s, next_s = np.sort(lead_s)[:2]
    if next_s - least_s <= _CLEAR * np.ptp(lead_s):
        doubts.append("another rank is nearly as late")
    world = max(line.world_size or 0 for line in lines)
    if world > len(lines):
        doubts.append(f"these are {len(lines)} of {world} ranks, and the straggler may be another")
    return doubts
