"""Finds the records among the paths that a user gave, and names their pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from raypower.report.record import has_header


class Found(NamedTuple):
    """`passed_over` has the folders' `.jsonl` files that are no records, such as a job's logs."""

    records: list[Path]
    passed_over: list[Path]


def find_records(paths: Iterable[Path]) -> Found:
    """A folder is searched to any depth. A file that is named is taken, and none is taken twice."""
    records: dict[Path, Path] = {}
    passed_over = []
    for path in paths:
        if not path.is_dir():
            records.setdefault(_identity(path), path)
            continue
        for inner in sorted(filter(Path.is_file, path.rglob("*.jsonl"))):
            # Only records are kept in a folder of this name, so one with no header is damaged.
            if inner.parent.name == "raypower" or has_header(inner):
                records.setdefault(_identity(inner), inner)
            else:
                passed_over.append(inner)
    return Found(list(records.values()), passed_over)


def page_names(records: Sequence[Path]) -> list[str]:
    """Each record's own name, with a number after it if an earlier record has that too."""
    # Some file systems ignore case.
    own = {record.stem.casefold() for record in records}
    seen: Counter[str] = Counter()
    names = []
    for record in records:
        key = record.stem.casefold()
        seen[key] += 1
        while seen[key] > 1 and f"{key}-{seen[key]}" in own:
            seen[key] += 1
        names.append(f"{record.stem}-{seen[key]}.html" if seen[key] > 1 else f"{record.stem}.html")
    return names


def _identity(path: Path) -> Path:
    try:
        return path.resolve()
    except (OSError, RuntimeError):
        return path
