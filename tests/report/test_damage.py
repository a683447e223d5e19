"""Whatever one key of a record has become, `report` still gives a page."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from raypower.cli import main
from raypower.measure.saving import Interval, Saving
from raypower.report import page, plots, stage_plot
from raypower.report.record import read_record

SAMPLE = Path(__file__).parents[1] / "promises/record-1.jsonl"
LINES = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
INTERVAL = {"change": -0.1, "low": -0.2, "high": 0.0}
PROOF = {"pairs": 4, "speed": INTERVAL, "power": INTERVAL, "energy": INTERVAL}
SAVING = Saving(Interval(2e3, 1e3, 3e3), used_j=1e5, blocks=2).fields()


def saved(lines, folder):
    (path := folder / "run.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def damaged(value):
    """Each way of misspelling one key in it, or of giving one a wrong value."""
    if isinstance(value, list) and value:
        yield value[:-1]
        yield from ([first, *value[1:]] for first in damaged(value[0]))
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield {f"{k}x" if k == key else k: v for k, v in value.items()}
            yield from (value | {key: wrong} for wrong in (None, 0, -1, "x", [], *damaged(inner)))


@pytest.mark.parametrize("kind", ["gpus", "sample", "change", "findings", "end"])
def test_a_damaged_key_costs_at_most_its_lines(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(plots, "png", lambda height, draw: b"")
    last = [line for line in LINES if line["kind"] == kind][-1]
    whole = last | {"proof": PROOF, "saving": SAVING} if kind == "findings" else last
    unread = set()
    for wrong in damaged(whole):
        record = read_record(saved([wrong if x["kind"] == kind else x for x in LINES], tmp_path))
        assert ("damaged, and left out" in page.render(record, 0.1)) == bool(record.unread)
        unread.add(bool(record.unread))
    assert unread == {True, False}


@pytest.mark.parametrize(
    ("kind", "key"), [("gpus", "gpus"), ("sample", "busy_s"), ("findings", "diagnosis")]
)
def test_a_hybrid_jobs_damaged_key_costs_at_most_its_lines(tmp_path, monkeypatch, kind, key):
    monkeypatch.setattr(plots, "png", lambda height, draw: b"")
    monkeypatch.setattr(stage_plot, "png", lambda height, draw: draw(Figure()))
    text = SAMPLE.with_name("record-2-hybrid.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    whole = [line for line in lines if line["kind"] == kind and line.get(key)][-1]
    for wrong in damaged({key: whole[key]}):
        changed = [whole | wrong if line["kind"] == kind else line for line in lines]
        record = read_record(saved(changed, tmp_path))
        assert ("damaged, and left out" in page.render(record)) == bool(record.unread)


@pytest.mark.parametrize("zeroed", [{True}, {False}, {True, False}])
def test_a_draw_of_zero_is_a_missing_reading(tmp_path, zeroed):
    lines = [
        line | {"power_w": [0, 0]} if line["kind"] == "sample" and line["tuned"] in zeroed else line
        for line in LINES
    ]
    arguments = ["report", str(saved(lines, tmp_path)), "-o", str(tmp_path / "page"), "--json"]
    summary = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert (summary["changes"]["power"], summary["saved_kwh"]) == (None, None)
    assert abs(summary["changes"]["speed"]["change"]) < 0.02


def test_the_terminal_is_told_of_lines_that_were_left_out(tmp_path):
    record = saved([LINES[0], {"kind": "sample", "step": "x"}, *LINES[1:]], tmp_path)
    arguments = ["report", str(record), "-o", str(tmp_path / "page"), "--json"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert "damaged, and left out: 1" in result.output
