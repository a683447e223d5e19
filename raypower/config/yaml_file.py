"""Reads a YAML file with every value left as text, for its setting to interpret.

Left to itself, YAML takes `0700` for 448 and `no` for false, and keeps the last of two equal keys.
"""

import math
import os
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

MOST_BYTES = 1 << 18
MOST_DEPTH = 8
_MOST_VALUES = 100_000


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises `ValueError` with the cause. A key with no value is left out."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the config: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise ValueError(f"a config may have {MOST_BYTES // 1024} KiB, and this is larger")
    try:
        # PyYAML takes no tab before a comment or a line's end.
        content = re.sub(rb"\t[\t ]*(?=#|\r?$)", b" ", content, flags=re.MULTILINE)
        _check_size(content)
        documents = list(yaml.load_all(content, _TextLoader))
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {_cause(error)}") from None
    settings, *others = [document for document in documents if document is not None] or [{}]
    if others:
        raise ValueError("it has several documents; remove the `---` between them")
    if not isinstance(settings, dict):
        raise ValueError("expected `key: value` lines, such as `mode: gpu-red`")
    return settings


def _check_size(content: bytes) -> None:
    """An alias counts as all the values that it stands for."""
    values = 0.0
    sizes: dict[str | None, float] = {}
    # For each list or mapping that is open: its anchor, and the count of values before it.
    opened: list[tuple[str | None, float]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = math.inf
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MOST_DEPTH:
            raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
        if values > _MOST_VALUES:
            raise ValueError("its aliases make it too large or too deep; write the values out")


def _cause(error: yaml.YAMLError) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position} is not text; save the file as UTF-8"
    return " ".join(str(error).split())


class _TextLoader(yaml.SafeLoader):
    # With no constructor for any tag, PyYAML asks the methods below.
    yaml_constructors: ClassVar[dict[Any, Any]] = {}

    def construct_scalar(self, node: Any) -> Any:
        return None if node.tag.endswith(":null") or not node.value.strip() else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        values = {}
        for key, value in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in lines:
                raise ValueError(f"{name} is set on lines {lines[name]} and {line}; keep one")
            lines[name] = line
            values[name] = self.construct_object(value)
            if values[name] is None and node.flow_style:
                _check_bare_key(name, line)
        if isinstance(values.get("<<"), dict):
            values = values.pop("<<") | values
        return {name: value for name, value in values.items() if value is not None}


def _check_bare_key(name: str, line: int) -> None:
    """Between braces, a slip turns a value into a key with none, which would be left out."""
    if re.match(r"[\d.]+ ?k?W?$", name, re.IGNORECASE):
        raise ValueError(
            f"line {line}: {name!r} has no key; write `key: value`, and no comma in a number"
        )
    if re.search(r"[:=\s]", name):
        raise ValueError(
            f"line {line}: {name!r} should be `key: value`, with a space after the colon"
        )
