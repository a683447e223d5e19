import csv
import json
import time
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from io import StringIO

import msgspec
import pytest
from pytest import approx

import raypower
from raypower.cli import main
from raypower.cli.options import mistakes
from raypower.client import relay
from raypower.coordinator import history_queries, store
from raypower.protocol import commands
from raypower.report.history.entries import IDLE, BudgetChange, SavingEntry
from tests.report.history.builders import DAY, HOUR, KWH, T0, job, sample, use, window, written

# These need no zone tables.
BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"
INDIA = "IST-5:30"


class Line:
    """To a head node with no coordinator, by way of JSON, as through the dashboard."""

    def send(self, request):
        command = commands.from_request(json.loads(json.dumps(request)))
        return relay.unpacked(relay.packed(history_queries.answer_from_saved_state(command)))


@contextmanager
def connected(address):
    with mistakes(raypower.ConfigError):
        yield Line()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPOWER_STATE_DIR", str(tmp_path))
    monkeypatch.setattr("raypower.cli.energy.connected", connected)
    monkeypatch.setattr("raypower.client.api.DriverLine", Line)
    return tmp_path / store.FOLDER


@pytest.fixture(autouse=True)
def set_zone():
    with pytest.MonkeyPatch.context() as patch:

        def set_to(zone):
            patch.setenv("TZ", zone)
            time.tzset()

        set_to(BERLIN)
        yield set_to
    time.tzset()


@pytest.fixture
def run(capsys):
    def printed(*arguments):
        main(["energy", *arguments], standalone_mode=False)
        return capsys.readouterr().out

    return printed


def line_with(text, word):
    [line] = [line for line in text.splitlines() if word in line]
    return " ".join(line.split())


def read_csv(text):
    return list(csv.DictReader(StringIO(text)))


def test_one_command_gives_each_teams_energy_in_the_last_week(folder, run):
    now_s = time.time() - T0
    uses = [use(user, now_s - DAY, now_s - HOUR, kwh) for user, kwh in (("a", 10), (IDLE, 2))]
    uses.append(use("b", now_s - 9 * DAY, now_s - 8 * DAY, 50))
    written(folder, jobs=[job("a", "nlp"), job("b", "vision")], uses=uses)
    asked = ["--since", "7d", "--by", "team", "--price", "0.2", "--currency", "EUR", "--co2", "400"]
    table = run(*asked)
    assert line_with(table, "nlp") == "nlp 10.00 23.00 2.00 4.00"
    assert line_with(table, "Total") == "Total 12.00 46.00 2.40 4.80"
    result = json.loads(run(*asked, "--json"))
    assert (result["energy_kwh"], result["cost"], result["co2_kg"]) == approx((12, 2.4, 4.8))
    rows = read_csv(run(*asked, "--csv"))
    assert [(row["team"], row["cost"], row["saved_kwh"]) for row in rows] == [
        ("nlp", "2", ""),
        (IDLE, "0.4", ""),
    ]
    assert raypower.energy(timedelta(days=7))["energy_kwh"] == approx(12)


@pytest.mark.parametrize(
    ("zone", "since", "until", "hours"),
    [
        (BERLIN, "2026-03-28", "2026-03-31", [24, 23, 24]),
        (BERLIN, "2026-10-24", "2026-10-27", [24, 25, 24]),
        (INDIA, "2026-03-28", "2026-03-30 00:30", [24, 24, 0.5]),
    ],
)
def test_days_are_those_of_the_clients_zone(folder, set_zone, zone, since, until, hours):
    start_s = datetime.fromisoformat(since).replace(tzinfo=timezone.utc).timestamp() - T0 - DAY
    written(folder, uses=[use("a", start_s, start_s + 5 * DAY, 5 * 24)])
    set_zone(zone)
    rows = raypower.energy(since, until, by="day")["rows"]
    assert [row["energy_kwh"] for row in rows] == approx(hours)
    assert rows[0]["day"] == since


def test_python_takes_times_as_text_datetimes_and_unix_seconds(folder):
    written(folder, uses=[use("a", 0, 2 * HOUR, 2)])
    for since in ("2026-03-02 02:00", datetime(2026, 3, 2, 2), T0 + HOUR, "2026-03-02T01:00Z"):
        assert raypower.energy(since)["energy_kwh"] == approx(1)
    with pytest.raises(raypower.ConfigError, match="by='user' should be one of job, team"):
        raypower.energy(by="user")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--since 7", "such as 7d or 12h"),
        ("--since 03/04/2026", "the day or the month first"),
        ("--since 1d --until 2d", "is not before until"),
        ("--since tomorrow", "is not before now"),
        ("--price 0,12", "decimal comma"),
        ("--co2 -4", "should not be negative"),
        ("--currency EUR", "needs a price"),
        ("--show rack", "should be windows, changes, levels"),
        ("--show group:r9", "has no level 'group:r9'"),
        ("--csv --json", "not both"),
    ],
)
def test_a_mistake_gets_its_cause(arguments, cause, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["energy", *arguments.split()])
    printed = capsys.readouterr()
    assert (ended.value.code > 0, printed.out) == (True, "")
    assert cause in printed.err


def test_names_stay_text_in_a_spreadsheet(folder, run):
    guarded = ["=1+1", " +A1", "@x", "-x", "12e345678901", "000123", "1-2", "MAR1", "TRUE", "'a"]
    kept = ['a,"b"\nc', "équipe 東京", "3f9c2a71b0de", "t5", "decoder-7"]
    cells = {name: f"'{name}" for name in guarded} | {name: name for name in kept}
    cells |= {"\t=x": "\\t=x", "a;=x": "a;'=x", "\x1b[2J\0\ud800": "\\x1b[2J\\x00\\ud800"}
    uses = [use(name, 0, 60, 99 - place) for place, name in enumerate(cells)]
    written(folder, jobs=[job(name, name, name=name) for name in cells], uses=uses)
    rows = read_csv(run("--csv"))
    for column in ("job", "name", "team"):
        assert [row[column] for row in rows] == list(cells.values())
    assert rows[0]["started"] == "2026-03-02T01:00:00+01:00"


def test_no_name_can_steer_the_terminal(folder, run):
    name = "\x1b[2J\r\x9b\u202e[/bold]\ud800"
    written(
        folder,
        jobs=[job(name, name, name=name)],
        uses=[use(name, 0, 60, 1, group=name)],
        levels=[sample(f"group:{name}", 0, 60, 1, 1, 1)],
        changes=[BudgetChange(T0, name, name, name)],
        windows=[window(id=name, level=name)],
    )
    for asked in (["--price", "1", "--currency", name], ["--by", "group"], ["--show", "levels"]):
        printed = run(*asked)
        assert printed.replace("\n", "").isprintable()
        assert "\\x1b[2J" in printed


def test_a_small_cost_does_not_read_as_zero(folder, run):
    written(folder, uses=[use("a", 0, HOUR, 0.0004)])
    assert line_with(run("--price", "0.12"), "Total") == "Total 0.00040 1.00 0.000048"


def test_what_is_unknown_simulated_or_inconclusive_is_said(folder, run):
    uses = [use("a", 0, HOUR, 4, estimated_j=KWH), use("dark", 0, HOUR, 0, unread_gpu_s=HOUR)]
    uses.append(use("sim", 0, HOUR, 50, is_simulated=True))
    written(folder, uses=uses, savings=[SavingEntry("a", 1, KWH, -KWH, 2 * KWH)])
    table = run()
    assert "unknown" in line_with(table, "dark")
    assert line_with(table, "Total") == "Total 4.00 2.00 25.0% 1.00 inconclusive (-1.00 to 2.00)"
    assert "1.00 GPU-hours could not be read" in table
    assert "Nothing is recorded from before 2026-03-02 01:00:00 CET" in run("--since", "2026-03-01")
    assert "50.00" in table.partition("simulated, and are not in the total")[2]


def test_a_table_of_many_jobs_is_cut_and_its_total_is_of_all(folder, run):
    written(folder, uses=[use(f"job-{index}", 0, 36, 1) for index in range(10_000)])
    table = run()
    assert len(table.splitlines()) < 60
    assert line_with(table, "Total") == "Total 10,000.00 100.00"
    assert "50 largest of 10,000 rows. The others have 9,950.00 kWh" in table


def test_a_window_is_shown_fit_to_hand_to_a_utility(folder, run):
    written(folder, windows=[window(watched_s=3590, unmeasured_s=90, energy_j=1800 * 3500)])
    assert [" ".join(line.split()) for line in run("--show", "windows").splitlines()[2:]] == [
        "Budget window w1 on cluster (ended)",
        "Limit 2,000 W for the GPUs",
        "From 2026-03-02 01:00:00 CET (UTC+01:00)",
        "Until 2026-03-02 02:00:00 CET (UTC+01:00)",
        "Ramp 1 min",
        "Time to comply 4.0 s",
        "Over the limit 3.0 s, in the time that was measured",
        "Not in force 14.0 s",
        "Unmeasured 90.0 s",
        "Unwatched 10.0 s",
        "Mean draw 1,800 W, in the time that was measured",
        "Peak draw 2,100 W, in the time that was measured",
    ]
    assert "for 3.0 s, and not measured for 100.0 s; the time to comply was 4.0 s" in run()


def test_a_limit_that_applied_for_part_of_a_row_says_for_how_long(folder, run):
    samples = [
        sample("cluster", 0, 56, None, 2500, 2000),
        sample("cluster", 56, 60, 1960, 1900, 1800),
    ]
    written(folder, levels=samples)
    assert "1,960 for 4 s" in run("--show", "cluster")


@pytest.mark.parametrize(
    ("show", "listed"),
    [([], "rows"), *((["--show", name], name) for name in ("windows", "changes", "levels"))],
)
def test_csv_has_every_field_that_json_has(folder, run, show, listed):
    written(
        folder,
        uses=[use("a", 0, 60, 1)],
        levels=[sample("cluster", 0, 60, 9, 8, 7)],
        changes=[BudgetChange(T0, "cluster", "9 W -> 8 W", "budget")],
        windows=[window()],
    )
    asked = [*show, "--price", "1", "--co2", "1"]
    [from_json] = json.loads(run(*asked, "--json"))[listed]
    [from_csv] = read_csv(run(*asked, "--csv"))
    for name, value in from_json.items():
        if name not in from_csv:
            moment = from_csv[name.removesuffix("_s")]
            assert value == (datetime.fromisoformat(moment).timestamp() if moment else None)
        elif isinstance(value, float):
            assert float(from_csv[name]) == approx(value)


def test_with_no_coordinator_the_history_is_found_in_the_state_dir(folder, tmp_path, run):
    assert "No energy is recorded" in run()
    assert not list(tmp_path.iterdir())
    store.SavedFile(folder).save(store.Saved(cluster={"state_dir": str(tmp_path / "volume")}))
    written(tmp_path / "volume", uses=[use("a", 0, 60, 3)])
    assert raypower.energy()["energy_kwh"] == 3
    (folder / "coordinator.json").write_bytes(msgspec.json.encode(store.Saved(format=99)))
    with pytest.raises(raypower.ConfigError, match="cannot find the energy history"):
        raypower.energy()


def test_an_answer_that_is_cut_short_in_the_log_is_refused():
    answer = {"rows": list(range(1000))}
    line = relay.packed(answer)
    assert relay.unpacked(f"{line}\nRay's own line") == answer
    for length in (len(line) - 4, len(line) // 2):
        with pytest.raises(ValueError, match="cut short"):
            relay.unpacked(line[:length])
