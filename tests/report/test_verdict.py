import json
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from raypower.cli import main
from raypower.config import Config
from raypower.report import page, simulation
from raypower.report.record import read_record
from raypower.report.summary import summarise
from raypower.report.wording import describe_money
from raypower.sim.scenario import Event, Scenario

SAMPLE = Path(__file__).parents[1] / "promises/record-1.jsonl"
CHANGING = Scenario(gpus=16, parallel="fsdp", events=(Event("workload-change", 200, 0.3),))
INTERVAL = {"change": -0.01, "low": -0.02, "high": -0.005}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch, tmp_path):
    monkeypatch.setattr(page, "_pictures", lambda record: {})
    monkeypatch.chdir(tmp_path)


def simulated(folder, scenario, steps, **settings):
    path = folder / "run.jsonl"
    result = simulation.simulate(scenario, Config(**settings), steps, path, lambda: None)
    return read_record(path), result


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("run"), CHANGING, 500, mode="gpu-red")


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def test_a_change_of_workload_is_not_reported_as_the_caps_doing(changed):
    record, truth = changed
    summary = summarise(record)
    assert summary["changes"]["proven"]
    assert summary["changes"]["energy"]["change"] == pytest.approx(truth["energy_change"], abs=0.01)
    assert summary["saved_kwh"] * 3.6e6 == pytest.approx(summary["saving"]["saved_j"])


def test_before_and_after_stops_at_a_change_of_workload(tmp_path):
    record, truth = simulated(tmp_path, CHANGING, 400, mode="gpu-realloc", budget_w=16 * 560)
    speed = summarise(record)["changes"]["speed"]["change"]
    assert speed == pytest.approx(truth["throughput_change"], abs=0.01)


def test_before_and_after_stops_at_a_change_of_budget(tmp_path):
    record, _ = simulated(tmp_path, Scenario(), 200, mode="gpu-realloc", budget_w=8 * 560)
    assert summarise(record)["changes"]
    for findings in record.findings:
        findings.budgets[0].limit_w *= 1 + findings.tuned
    assert summarise(record)["changes"] is None


def test_a_short_noisy_run_gets_no_figure_and_is_told_why(tmp_path):
    record, _ = simulated(tmp_path, Scenario(gpus=16, jitter=0.01), 120, mode="gpu-red")
    summary = summarise(record, 0.1)
    assert [summary[key] for key in ("changes", "saving", "saved_kwh", "saved_money")] == [None] * 4
    assert "no baseline block could be compared" in summary["verdict"]


def test_a_saving_whose_interval_includes_zero_is_inconclusive(changed, monkeypatch):
    record, _ = changed
    last = record.findings[-1]
    monkeypatch.setattr(last, "saving", last.saving | {"low_j": -1.0})
    summary = summarise(record)
    assert not summary["changes"]["proven"]
    assert "inconclusive" in summary["verdict"]
    assert "saved on the same work" not in page.render(record, 0.1)


@pytest.mark.parametrize(("high", "is_proven"), [(-0.005, True), (0.005, False)])
def test_a_proof_whose_interval_includes_zero_is_inconclusive(high, is_proven):
    record = read_record(SAMPLE)
    energy = INTERVAL | {"high": high}
    record.findings[-1].proof = {"pairs": 4, "speed": INTERVAL, "power": INTERVAL, "energy": energy}
    summary = summarise(record)
    assert summary["changes"]["proven"] == (summary["saved_kwh"] is not None) == is_proven
    assert ("inconclusive" in summary["verdict"]) != is_proven


def test_the_page_has_the_date_with_its_zone_the_cost_and_no_forecast(changed, monkeypatch):
    record, _ = changed
    monkeypatch.setattr(record.header, "time_s", 1_800_000_000.0)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        text = page.render(record, 0.002, "EUR")
    time.tzset()
    assert "2027-01-15 09:00:00 CET (UTC+01:00)" in text
    summary = summarise(record, 0.002)
    assert summary["energy_money"] == summary["energy_kwh"] * 0.002
    assert f"<b>{summary['energy_money']:.4f} EUR</b>" in text
    assert any("may save" in f.diagnosis["summary"] for f in record.findings if f.diagnosis)
    assert "is power-limited" in text
    assert "may save" not in text


@pytest.mark.parametrize(
    ("amount", "text"),
    [(0.00123, "0.0012"), (-0.004, "-0.0040"), (1234.5, "1,234.50"), (0, "0.00")],
)
def test_small_money_does_not_read_as_zero(amount, text):
    assert describe_money(amount) == text


def test_a_folder_gives_a_page_for_each_record_whatever_else_it_holds(tmp_path):
    for name in ("a/run.jsonl", "b/run.jsonl", "b/run-2.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLE, tmp_path / name)
    (tmp_path / "a/metrics.jsonl").write_text('{"loss": 1}\n')
    (tmp_path / "a/notes.txt").write_text("notes")
    result = report(".", "a/run.jsonl", "-o", "pages")
    assert result.exit_code == 0
    assert "metrics.jsonl is not a run record" in result.output
    pages = {path.name for path in (tmp_path / "pages").iterdir()}
    assert pages == {"run.html", "run-2.html", "run-3.html"}


def test_a_damaged_record_fails_the_command_and_loses_no_other(tmp_path):
    (tmp_path / "raypower").mkdir()
    (tmp_path / "raypower/bad.jsonl").write_bytes(b"\0\0")
    shutil.copy(SAMPLE, tmp_path / "raypower/good.jsonl")
    result = report("raypower", "--json")
    answer = json.loads(next(line for line in result.output.splitlines() if line[0] == "{"))
    assert result.exit_code == 1
    assert [one["page"] for one in answer["reports"]] == ["good.html"]
    assert [one["record"] for one in answer["failures"]] == ["raypower/bad.jsonl"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["."], "no run record under"), ([SAMPLE, SAMPLE, "-o", "a.html"], "should be a folder")],
)
def test_several_records_that_cannot_be_reported_say_why(arguments, cause):
    result = report(*arguments)
    assert result.exit_code
    assert cause in result.output
