"""Finds trace files, and reads their events: only the few fields that the analysis needs."""

import gzip
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

MOST_BYTES = 2 << 30
_CHUNK_BYTES = 1 << 24


class TraceError(Exception):
    """Its message names the file and the cause."""


class Arguments(Struct, gc=False, frozen=True):
    stream: Any = None
    correlation: Any = None
    bytes: Any = None


class Event(Struct, gc=False):
    ph: Any = None
    cat: Any = None
    name: Any = ""
    tid: Any = None
    ts: float | None = None
    dur: float | None = None
    args: Arguments | None = None


class Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class Content(Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Distributed | None = None
    base_time_nanoseconds: int = 0


def find(paths: Sequence[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
        elif inside := sorted(p for p in path.iterdir() if p.name.endswith((".json", ".json.gz"))):
            found += inside
        else:
            raise TraceError(f"{path}: this folder has no .json or .json.gz file")
    return found


def load(path: Path, most_bytes: int = MOST_BYTES) -> Content:
    text = _unpacked(path, most_bytes)
    try:
        try:
            content = _decoded(text)
        except UnicodeDecodeError:  # The profiler copies names as they are.
            content = _decoded(text.decode(errors="replace"))
    except msgspec.ValidationError as error:
        raise TraceError(f"{path}: it is not a profiler trace ({error})") from None
    except (msgspec.DecodeError, RecursionError) as error:
        if not text:
            raise TraceError(f"{path}: it is empty") from None
        begins_as_json = isinstance(error, msgspec.DecodeError) and re.match(rb"\s*[{[]", text)
        cause = "it is cut short or damaged" if begins_as_json else "it is not a profiler trace"
        raise TraceError(f"{path}: {cause} ({error})") from None
    if not any(event.ph and event.ts is not None for event in content.trace_events):
        raise TraceError(f"{path}: it is not a profiler trace, as it has no timed event")
    return content


def _decoded(text: bytearray | str) -> Content:
    found = msgspec.json.decode(text, type=Content | list[Event], strict=False)
    return found if isinstance(found, Content) else Content(found)


def _unpacked(path: Path, most_bytes: int) -> bytearray:
    text = bytearray()
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while len(text) <= most_bytes and (chunk := file.read(_CHUNK_BYTES)):
                text += chunk
    except EOFError:
        raise TraceError(f"{path}: it is cut short") from None
    except (OSError, zlib.error) as error:
        raise TraceError(
            f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}"
        ) from None
    if len(text) > most_bytes:
        raise TraceError(
            f"{path}: unpacked, it is over {most_bytes >> 20} MiB; profile fewer steps"
        )
    if text.startswith(b"\xef\xbb\xbf"):
        del text[:3]
    return text
