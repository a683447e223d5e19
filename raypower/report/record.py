"""A run record on disk: lines of JSON, only ever appended to, and bounded in size."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

import raypower

# Format 2 added samples with no `step_s`, and the kind of control. Format 1 reads as a part of it.
FORMAT = 2
MOST_BYTES = 1 << 26
WHERE = "a job leaves its record in its storage, as raypower/ID.jsonl"
# Half of the file is for cap changes, and a little for its last lines.
_SHARES = {"sample": 0.35, "findings": 0.08, "gpus": 0.02, "change": 0.5}
# Every release has written a line's kind first.
_HEADER_START = re.compile(rb'\{\s*"kind"\s*:\s*"header"')
_HEADER_START_BYTES = 64

Values = list[float | None] | None
Stage = Annotated[int, Meta(ge=0, lt=1 << 31)]


class RecordError(Exception):
    """The file is no run record that this release can read."""


class _Line(Struct, tag_field="kind", kw_only=True):
    time_s: float


class Header(_Line, tag="header"):
    format: int
    version: str
    id: str
    name: str
    simulated: bool
    settings: dict[str, Any]


class Place(Struct):
    id: str | None
    node: str
    host: str
    stage: Stage | None = None
    group: str | None = None


class Gpus(_Line, tag="gpus"):
    gpus: list[Place]


class Point(_Line, tag="sample"):
    step: int
    step_s: float | None
    tuned: bool
    energy_j: float
    cap_w: list[float | None]
    power_w: Values
    clock_mhz: Values
    temp_c: Values
    lead_s: Values
    busy_s: Values = None

    def __post_init__(self) -> None:
        series = (self.power_w, self.clock_mhz, self.temp_c, self.lead_s, self.busy_s)
        if not self.cap_w or any(values and len(values) != len(self.cap_w) for values in series):
            raise ValueError("its lists are not all of one value for each GPU")


class Change(_Line, tag="change"):
    step: int
    reason: str
    caps_w: Values


class Use(Struct):
    level: str
    name: str | None
    limit_w: float | None
    caps_w: float | None
    power_w: float | None


class _Straggler(Struct):
    rank: Annotated[int, Meta(ge=0)]
    cause: str
    evidence: list[str]


class _Diagnosis(Struct):
    summary: str
    stragglers: list[_Straggler]
    heavy_stage: Stage | None = None
    finding: str = ""


class _Interval(Struct):
    change: Annotated[float, Meta(gt=-1)]
    low: float
    high: float


class _Proof(Struct):
    pairs: int
    speed: _Interval | None
    power: _Interval | None
    energy: _Interval | None


class _Change(Struct):
    change: float
    low: float
    high: float


class _Saving(Struct):
    saved_j: float
    low_j: float
    high_j: float
    used_j: Annotated[float, Meta(ge=0)]
    blocks: Annotated[int, Meta(gt=0)]
    speed: _Change
    power: _Change


class Findings(_Line, tag="findings"):
    """`since_s` is when its coordinator began the job's record. `saving` counts from then."""

    tuned: bool
    mode: str
    counters: bool
    budgets: list[Use]
    leads_s: list[tuple[int, list[float | None]]]
    warnings: list[str]
    diagnosis: dict[str, Any] | None
    proof: dict[str, Any] | None
    control: str | None = None
    control_reason: str | None = None
    saving: dict[str, Any] | None = None
    since_s: float | None = None

    def __post_init__(self) -> None:
        """They stay plain values, with any later release's fields, but must have what is read."""
        msgspec.convert(self.diagnosis, _Diagnosis | None)
        msgspec.convert(self.proof, _Proof | None)
        msgspec.convert(self.saving, _Saving | None)


class End(_Line, tag="end"):
    outcome: str
    changes_left_out: int = 0


class RecordWriter:
    """As a kind of line uses up its share of the file, ever fewer of that kind are kept.

    Cap changes lose their lists of caps first, and are left out only when even that is too much.
    """

    def __init__(self, path: Path, header: Header, most_bytes: int = MOST_BYTES) -> None:
        self.path = path
        self._most_bytes = most_bytes
        self._used: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(header) + b"\n")

    def add(self, lines: Iterable[bytes], *, last: bool = False) -> None:
        """With `last`, these are the final lines, and findings among them are always kept."""
        kept = [line + b"\n" for given in lines if (line := self._thinned(given, last))]
        if kept:
            with self.path.open("ab") as file:
                file.writelines(kept)

    def end(self, outcome: str, time_s: float) -> None:
        end = End(time_s=time_s, outcome=outcome, changes_left_out=self._skipped["change"])
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(end) + b"\n")

    def _thinned(self, line: bytes, last: bool) -> bytes | None:
        kind = line.split(b'"', 4)[3].decode()
        left = 1 - (self._used[kind] + len(line) + 1) / (_SHARES.get(kind, 0.01) * self._most_bytes)
        if kind == "change" and left < 0.5:
            line = msgspec.json.encode(msgspec.json.decode(line) | {"caps_w": None})
        # Each quarter of what is left covers twice as long as the one before.
        stride = 2 ** int(math.log(left, 0.75)) if left > 0 else math.inf
        stride = 1 if kind in ("change", "gpus") and left > 0 else stride
        if self._skipped[kind] + 1 < stride and not (last and kind == "findings"):
            self._skipped[kind] += 1
            return None
        self._skipped[kind] *= kind == "change"
        self._used[kind] += len(line) + 1
        return line


def header(job_id: str, name: str, settings: dict[str, Any], simulated: bool) -> Header:
    return Header(
        time_s=time.time(),
        format=FORMAT,
        version=raypower.__version__,
        id=job_id,
        name=name,
        simulated=simulated,
        settings=settings,
    )


@dataclass
class Record:
    """`unread` counts lines that were cut short or damaged. With no `end`, the run was cut off."""

    header: Header
    gpus: list[Place] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)
    end: End | None = None
    unread: int = 0


def read_record(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            content = file.read(2 * MOST_BYTES + 1)
    except IsADirectoryError:
        raise RecordError(f"{path}: it is a folder; {WHERE}") from None
    except OSError as error:
        raise RecordError(f"{path}: cannot read it: {error.strerror}") from None
    if len(content) > 2 * MOST_BYTES:
        raise RecordError(f"{path}: it is larger than any run record")
    first, *lines = content.splitlines() or [b""]
    record = Record(_header(path, first))
    decoder = msgspec.json.Decoder(Gpus | Point | Change | Findings | End)
    for line in filter(None, lines):
        try:
            _file(record, decoder.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            record.unread += 1
    return record


def has_header(path: Path) -> bool:
    """Whether it begins as a run record does. One that cannot be read may be a record too."""
    try:
        with path.open("rb") as file:
            return bool(_HEADER_START.match(file.read(_HEADER_START_BYTES)))
    except OSError:
        return True


def _header(path: Path, line: bytes) -> Header:
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        if fields["kind"] == "header" and fields["format"] > FORMAT:
            raise RecordError(f"{path}: it is from a later release of raypower; upgrade to read it")
        return msgspec.convert(fields, Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
        raise RecordError(f"{path}: it is not a run record; {WHERE}") from None


def _file(record: Record, line: _Line) -> None:
    if isinstance(line, Gpus):
        record.gpus = line.gpus
    elif isinstance(line, Point):
        record.points.append(line)
    elif isinstance(line, Change):
        record.changes.append(line)
    elif isinstance(line, Findings):
        record.findings.append(line)
    elif isinstance(line, End):
        record.end = line
