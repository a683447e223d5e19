"""One list of an energy result as CSV, in which a name stays text in a spreadsheet."""

import csv
import re
from datetime import datetime, timezone
from io import StringIO

from raypower.cli.options import plain
from raypower.report.fields import Fields

_HEADS = {
    "job": "job name team kind mode gpus started_s ended_s outcome",
    "team": "team kind",
    "group": "group",
    "day": "day",
}
_AMOUNTS = (
    "simulated energy_kwh gpu_hours estimated_share unread_gpu_hours "
    "saved_kwh saved_low_kwh saved_high_kwh saving_inconclusive saving_coverage"
)
_COLUMNS = {
    "windows": (
        "id level simulated status limit_w wall_limit_w from_s until_s ramp_s "
        "time_to_comply_s over_s not_in_force_s unmeasured_s unwatched_s mean_w peak_w energy_kwh"
    ),
    "changes": "time_s level change cause",
    "levels": (
        "level host simulated from_s until_s limit_w caps_w power_w peak_w sampled_s limited_s "
        "unmeasured_s"
    ),
}
# These are written in ISO 8601, under names without the unit.
_TIMES = ("started_s", "ended_s", "from_s", "until_s", "time_s")

# Where a comma marks decimals, a spreadsheet starts a new cell at a semicolon, quoted or not.
_FORMULA = re.compile(r"(^|[;\n])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_PART_OF_VALUE = rf"[\d\W]|(?<=\d)[et](?=[-+]?\d)|[ap]m\b|{_MONTH}"
# What a spreadsheet would take for a number, a date, a time, a truth value or an error.
_VALUE = re.compile(rf"(?=.*\d)(?:{_PART_OF_VALUE})+|true|false|[#'].*", re.I | re.S)


def render(result: Fields, listed: str) -> str:
    """`listed` is `rows`, `windows`, `changes` or `levels`. What is not known is left empty."""
    if listed == "rows":
        columns = f"{_HEADS[result['by']]} {_AMOUNTS}".split()
        columns += ["cost", "currency"] if result["price"] is not None else []
        columns += ["co2_kg"] if result["co2_g_per_kwh"] is not None else []
        currency = {"currency": result["currency"]}
        rows = [row | currency for row in result["rows"] + result["simulated_rows"]]
    else:
        columns = _COLUMNS[listed].split()
        rows = result[listed]
    text = StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(name.removesuffix("_s") if name in _TIMES else name for name in columns)
    writer.writerows([_cell(name, row[name]) for name in columns] for row in rows)
    return text.getvalue()


def as_text(name: str) -> str:
    """With an apostrophe first, if a spreadsheet would take it for anything but text."""
    spelt_out = "\n".join(map(plain, name.split("\n")))
    if _VALUE.fullmatch(spelt_out.strip()) and not _FORMULA.match(spelt_out):
        spelt_out = f"'{spelt_out}"
    return _FORMULA.sub(r"\1'", spelt_out)


def _cell(column: str, value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return value if column == "day" else as_text(value)
    if not isinstance(value, int | float):
        return value
    if column in _TIMES:
        return datetime.fromtimestamp(value, timezone.utc).astimezone().isoformat("T", "seconds")
    return f"{value:.12g}"
