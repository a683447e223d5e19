"""A sample of each format of the energy history, as a release wrote it. Never change one."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from pytest import approx

from raypower.client.energy import ask, make_query, read_rates
from raypower.coordinator.history_queries import answer
from raypower.protocol.commands import from_request
from raypower.report.history.entries import Batch
from raypower.report.history.store import FILE, History
from tests.report.history.builders import DAY, kwh_by, query, use

SAMPLE = Path(__file__).with_name("history-1.sqlite")


def sample_energy(by):
    """A result in which every list has something in it."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SAMPLE, Path(folder, FILE))
        line = SimpleNamespace(send=lambda request: answer(Path(folder), from_request(request)))
        return ask(line, make_query(None, None, by, "levels"), read_rates(0.1, "EUR", 400))


def test_a_history_of_format_1_opens_whole():
    result = sample_energy("job")
    rows = {row["job"]: row for row in result["rows"]}
    energies_kwh = {name: row["energy_kwh"] for name, row in rows.items()}
    assert energies_kwh == approx({"a": 12, "b": 5, "(idle)": 2, "(unmanaged)": 1})
    assert (rows["a"]["team"], rows["a"]["gpus"], rows["a"]["saved_kwh"]) == ("nlp", 8, approx(1))
    assert (rows["b"]["team"], rows["b"]["estimated_share"]) == ("odd\0\ud800", approx(0.2))
    assert result["unread_gpu_hours"] == approx(60 / 3600)
    assert [row["energy_kwh"] for row in result["simulated_rows"]] == approx([3])
    assert [(w["time_to_comply_s"], w["mean_w"]) for w in result["windows"]] == [(4, 1800)]
    assert [change["change"] for change in result["changes"]] == ["2400 W -> 2000 W"]
    draws_w = {row["level"]: row["power_w"] for row in result["levels"]}
    assert draws_w == {"cluster": 1800, "group:r0": 900}
    assert sample_energy("day")["energy_kwh"] == approx(20)


def test_a_history_of_format_1_is_written_on(tmp_path):
    shutil.copy(SAMPLE, tmp_path / FILE)
    history = History(tmp_path)
    assert history.meters() == b"sample"
    history.write(Batch(uses=[use("a", 0, 60, 1, group="r0")]))
    assert (kwh_by(tmp_path, "group"), history.warnings) == (approx({"r0": 15, None: 6}), [])
    assert [query(tmp_path, time_s)["resolution_s"] for time_s in (30, 20 * DAY)] == [3600, 60]
    assert query(tmp_path, level="node:gpu-1")["levels"][0]["caps_w"] == 700
