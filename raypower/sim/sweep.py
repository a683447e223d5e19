"""Reads a user's own sweep of cap, throughput and draw, as a spreadsheet may have saved it."""

import csv
import re

import numpy as np
import webencodings

from raypower import quantities
from raypower.sim.parts import Curve, Part

MOST_BYTES = 1 << 20
# A heading is matched by the first of these that it contains, so "power limit" is a cap.
_WORDS = {
    "cap": ("cap", "limit"),
    "throughput": ("throughput", "speed", "token", "sample"),
    "draw": ("draw", "power"),
}
_DELIMITERS = ",;\t|"
_USUAL_SPREAD = 0.042
_USUAL_MHZ = 1500.0


def part_from(content: bytes) -> Part:
    """Raises `ValueError` with the line and the cause. Rows for one cap are averaged."""
    if len(content) > MOST_BYTES:
        raise ValueError(f"a sweep may have {MOST_BYTES >> 20} MiB, and this is larger")
    text, _ = webencodings.decode(content, "utf-8", errors="replace")
    # In a number, the one character that a legacy code page adds is a no-break space.
    lines = text.replace("\N{REPLACEMENT CHARACTER}", " ").splitlines()
    points = np.array(_points(lines)).reshape(-1, 3)
    caps_w = np.unique(points[:, 0])
    if len(caps_w) < 3:
        raise ValueError(f"a sweep needs at least 3 different caps, and this has {len(caps_w)}")
    _, throughput, draw_w = np.array([points[points[:, 0] == w].mean(axis=0) for w in caps_w]).T
    if caps_w[0] < 10 or (draw_w < 0.05 * caps_w).any():
        raise ValueError(
            "a cap or a draw is too low for a GPU; give both in watts, or write kW after each"
        )
    if (draw_w > 1.2 * caps_w).any():
        raise ValueError("the draw is far above the cap; give both in watts, for one GPU")
    if throughput[-1] < 0.98 * throughput[0]:
        raise ValueError("the throughput falls as the cap rises; give work per second, not time")
    curve = Curve.measured(caps_w, throughput, draw_w)
    return Part("your sweep", float(caps_w[0]), float(caps_w[-1]), _USUAL_MHZ, curve, _USUAL_SPREAD)


def _points(lines: list[str]) -> list[list[float]]:
    start, delimiter, columns = _header(lines)
    points = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = _cells(line, delimiter)
        if not any(cells) or _is_comment(line) or cells == _cells(lines[start], delimiter):
            continue
        if any(cells[len(_cells(lines[start], delimiter)) :]):
            raise ValueError(f"line {number} has more cells than the header; remove stray commas")
        cells += [""] * max(columns.values())
        points.append([_value(cells[i], key, delimiter, number) for key, i in columns.items()])
    return points


def _header(lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            meanings = [_meaning(cell) for cell in _cells(line, delimiter)]
            if set(meanings) >= set(_WORDS) and not _is_comment(line):
                for key in _WORDS:
                    if meanings.count(key) > 1:
                        raise ValueError(f"line {index + 1} has two columns for {key}; keep one")
                return index, delimiter, {key: meanings.index(key) for key in _WORDS}
    raise ValueError("no line is a header with the columns cap_w, throughput and draw_w")


def _is_comment(line: str) -> bool:
    """A spreadsheet's errors, such as #DIV/0! and #N/A, begin the same way."""
    return bool(re.match(r"\s*#(?![A-Z/0]+[!?]|N/A)", line))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    except csv.Error as error:
        raise ValueError(f"it is not a CSV file: {error}") from None


def _meaning(heading: str) -> str | None:
    words = _WORDS.items()
    return next((key for key, hints in words if any(h in heading.lower() for h in hints)), None)


def _value(cell: str, key: str, delimiter: str, line: int) -> float:
    text = re.sub(r"(?<=\d)['\s](?=\d{3}\b)", "", cell)
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,}", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"\d{1,3}(\.\d{3})+,\d+", text):
        text = text.replace(".", "").replace(",", ".")
    elif not re.search(r"(?<!\d)[1-9]\d{0,2},\d{3}(?!\d)", text):
        text = text.replace(",", ".")
    try:
        # Where cells are parted by semicolons, a point may well mark thousands.
        if delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
            raise ValueError("could be thousands or decimals; save it with no thousands separator")
        value = quantities.number(text) if key == "throughput" else quantities.watts(text)
        if value <= 0:
            raise ValueError("should be greater than 0")
    except ValueError as error:
        raise ValueError(f"line {line}: {key} {cell[:40]!r} {error}") from None
    return value
