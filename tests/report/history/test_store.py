import itertools
import multiprocessing
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from pytest import approx

from raypower.report.history import database, retention, thinning
from raypower.report.history.entries import IDLE, Batch, BudgetChange, SavingEntry
from raypower.report.history.store import FILE, History, HistoryError
from tests.report.history.builders import (
    DAY,
    HOUR,
    KWH,
    T0,
    job,
    kwh_by,
    query,
    sample,
    thin_fully,
    use,
    window,
    written,
)


def sql(folder, statement):
    with closing(sqlite3.connect(folder / FILE)) as connection:
        return connection.execute(statement).fetchall()


def on_each_connection(monkeypatch, prepare):
    connect = database._connect

    def prepared(path):
        connection = connect(path)
        prepare(connection)
        return connection

    monkeypatch.setattr(database, "_connect", prepared)


def is_killed(work, is_fatal):
    """Run it in a process that dies at the first SQL statement that `is_fatal`."""

    def prepare(connection):
        # Changes then reach the file before their commit, as those of a large write do.
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("PRAGMA synchronous = OFF")
        connection.set_trace_callback(lambda statement: is_fatal(statement) and os._exit(9))

    def run():
        on_each_connection(pytest.MonkeyPatch(), prepare)
        work()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, 9)
    return process.exitcode == 9


def test_nothing_is_created_before_the_first_write_and_then_it_is_private(tmp_path):
    history = History(tmp_path / "first")
    history.thin(T0)
    history.move_to(tmp_path / "state")
    assert (history.meters(), list(tmp_path.iterdir())) == (None, [])
    history.write(Batch(meters=b"\0one"))
    history.write(Batch())
    assert History(tmp_path / "state").meters() == b"\0one"
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0]
    assert sql(tmp_path / "state", "PRAGMA journal_mode") == [("delete",)]


def test_a_deleted_file_is_started_again_with_the_running_jobs_teams(tmp_path):
    history = written(tmp_path / "state", jobs=[job("a", "nlp")], uses=[use("a", 0, 60, 1)])
    shutil.rmtree(tmp_path / "state")
    history.write(Batch(uses=[use("a", 60, 120, 2)]))
    assert kwh_by(tmp_path / "state", "team") == {"nlp": 2}
    assert "was deleted" in history.warnings[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"not a database" * 100,
        lambda whole: whole[:5000],
        lambda whole: whole[:4096] + random.Random(0).randbytes(len(whole) - 4096),
    ],
)
def test_a_damaged_file_is_set_aside_as_it_is(tmp_path, damage):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)])
    damaged = damage((tmp_path / FILE).read_bytes())
    (tmp_path / FILE).write_bytes(damaged)
    with pytest.raises(HistoryError, match="is damaged"):
        query(tmp_path)
    history.write(Batch(uses=[use("a", 60, 120, 2)]))
    [kept] = tmp_path.glob("history-damaged-*")
    assert (kept.read_bytes(), kwh_by(tmp_path, "job")) == (damaged, {"a": 2})
    assert kept.name in history.warnings[0]
    assert kept.name in query(tmp_path)["warnings"][0]


def test_a_later_releases_file_is_refused_and_left_as_it_is(tmp_path):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)])
    sql(tmp_path, "PRAGMA user_version = 2")
    before = (tmp_path / FILE).read_bytes()
    calls = [history.meters, lambda: history.write(Batch()), lambda: history.thin(T0)]
    for call in [*calls, lambda: query(tmp_path), lambda: history.move_to(tmp_path / "new")]:
        with pytest.raises(HistoryError, match="later release"):
            call()
    assert (tmp_path / FILE).read_bytes() == before
    assert history.meters() is None


def test_a_full_disk_takes_none_of_a_batch(tmp_path, monkeypatch):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)], meters=b"old")
    batch = Batch(uses=[use("a", 60, HOUR, 2)], meters=bytes(100_000))
    on_each_connection(monkeypatch, lambda db: db.execute("PRAGMA max_page_count = 30"))
    with pytest.raises(HistoryError, match="disk is full"):
        history.write(batch)
    assert (kwh_by(tmp_path, "job"), history.meters()) == ({"a": 1}, b"old")
    monkeypatch.undo()
    history.write(batch)
    assert kwh_by(tmp_path, "job") == approx({"a": 3})


def test_a_folder_that_cannot_be_made_is_a_history_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HistoryError, match="cannot write the energy history"):
        written(tmp_path / "file" / "state")


def test_a_write_that_was_killed_leaves_nothing_and_the_file_can_be_read(tmp_path):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)])
    before = (tmp_path / FILE).read_bytes()
    batch = Batch(uses=[use("a", 60, DAY, 2)])
    assert is_killed(lambda: history.write(batch), lambda statement: statement == "COMMIT")
    assert (tmp_path / FILE).read_bytes() != before
    assert kwh_by(tmp_path, "job") == {"a": 1}


def test_thinning_takes_small_steps_and_changes_no_total(tmp_path, monkeypatch):
    monkeypatch.setattr(thinning, "_ROWS_AT_ONCE", 500)
    levels = [sample(level, 0, DAY, 9, 8, 7) for level in ("cluster", "node:a")]
    history = written(tmp_path, uses=[use("a", 30, DAY + 30, 7)], levels=levels)
    counts = [sql(tmp_path, "SELECT count(*) FROM uses")[0][0]]
    while history.thin(T0 + 500 * DAY):
        counts.append(sql(tmp_path, "SELECT count(*) FROM uses")[0][0])
        assert kwh_by(tmp_path, "job") == approx({"a": 7})
    assert max(before - after for before, after in itertools.pairwise(counts)) <= 501
    assert counts[-1] == 2
    assert sql(tmp_path, "SELECT width_s FROM level_samples") == [(DAY,)]
    assert sql(tmp_path, "SELECT * FROM node_samples") == []


def test_a_use_that_reaches_back_into_thinned_days_is_counted_once(tmp_path):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)])
    thin_fully(history, 20 * DAY)
    history.write(Batch(uses=[use(IDLE, 0, 20 * DAY, 20 * 24)]))
    assert kwh_by(tmp_path, "job", 0, 19 * DAY + 1.5 * HOUR) == approx({"a": 1, IDLE: 457.5})
    assert sql(tmp_path, f"SELECT min(width_s) FROM uses WHERE start_s = {T0}") == [(HOUR,)]


def test_detail_comes_back_after_the_clock_was_a_year_ahead(tmp_path):
    history = written(tmp_path, uses=[use("a", 0, 60, 1)])
    thin_fully(history, 365 * DAY)
    history.thin(T0 + HOUR)
    history.write(Batch(uses=[use("a", DAY, DAY + 60, 2)]))
    result = query(tmp_path, DAY, DAY + 30)
    assert (result["energy_kwh"], result["resolution_s"]) == (1, 60)
    assert query(tmp_path)["energy_kwh"] == 3


def test_a_file_over_the_size_limit_loses_detail_early(tmp_path, monkeypatch):
    history = written(tmp_path, uses=[use("a", 0, 2 * DAY, 48)])
    monkeypatch.setattr(retention, "SIZE_LIMIT_BYTES", (tmp_path / FILE).stat().st_size - 10_000)
    thin_fully(history, HOUR)
    assert [query(tmp_path, time_s)["resolution_s"] for time_s in (HOUR, DAY + HOUR)] == [900, 60]
    assert query(tmp_path)["energy_kwh"] == approx(48)


def two_histories(tmp_path):
    """They share a job, the idle GPUs, a window and a day, which the old one has thinned."""
    for name, epoch in (("volume", 1), ("head", 2)):
        history = written(
            tmp_path / name,
            jobs=[job(name), job("both", outcome=name)],
            uses=[use(user, 0, 60, epoch) for user in (name, IDLE, "both")],
            savings=[SavingEntry("both", epoch, KWH, 0, 2 * KWH)],
            levels=[sample("cluster", 60 * epoch, 60 * epoch + 60, None, 9, 100 * epoch)],
            changes=[BudgetChange(T0 + epoch, "cluster", name, "up")],
            windows=[window(epoch=epoch, watched_s=1000)],
            meters=name.encode(),
        )
    thin_fully(History(tmp_path / "volume"), 20 * DAY)
    return history


def assert_merged(tmp_path, folder="volume"):
    expected = {"volume": 1, "head": 2, "both": 3, IDLE: 3}
    assert kwh_by(tmp_path / folder, "job") == kwh_by(tmp_path / folder, "job", 0, 90) == expected
    assert kwh_by(tmp_path / folder, "day") == {"2026-03-02": 9}
    result = query(tmp_path / folder, level="cluster")
    assert (result["saved_kwh"], len(result["changes"]), result["warnings"]) == (2, 2, [])
    assert [(row["power_w"], row["sampled_s"]) for row in result["levels"]] == [(150, 120)]
    assert result["windows"][0]["unwatched_s"] == HOUR - 2000
    assert list(tmp_path.glob("*/*.sqlite")) == [tmp_path / folder / FILE]


def test_a_move_merges_two_histories_and_the_running_coordinators_entries_win(tmp_path):
    history = two_histories(tmp_path)
    history.move_to(tmp_path / "volume")
    assert_merged(tmp_path)
    assert (history.meters(), history.warnings) == (b"head", [])
    assert sql(tmp_path / "volume", "SELECT outcome FROM jobs WHERE id = 'both'") == [("head",)]


def test_a_move_that_is_killed_at_any_change_loses_and_doubles_nothing(tmp_path):
    two_histories(tmp_path / "before")
    for fatal in itertools.count():
        root = shutil.copytree(tmp_path / "before", tmp_path / str(fatal))
        steps = itertools.count()

        def move(root=root):
            History(root / "head").move_to(root / "volume")

        def is_fatal(statement, steps=steps, fatal=fatal):
            return statement.startswith(("BEGIN", "COMMIT", "DETACH")) and next(steps) == fatal

        was_killed = is_killed(move, is_fatal)
        move()
        assert_merged(root)
        if not was_killed:
            break
    assert fatal >= 7


def test_the_target_alone_finishes_a_move_and_keeps_its_newer_meters(tmp_path):
    history = two_histories(tmp_path)
    assert is_killed(lambda: history.move_to(tmp_path / "volume"), lambda s: "ATTACH" in s)
    assert "former folder" in query(tmp_path / "volume")["warnings"][0]
    later = written(tmp_path / "volume", meters=b"later")
    assert later.meters() == b"later"
    assert_merged(tmp_path)


def test_a_move_to_a_full_disk_goes_on_to_the_next_folder(tmp_path, monkeypatch):
    history = two_histories(tmp_path)
    history.write(Batch(meters=bytes(200_000)))
    on_each_connection(monkeypatch, lambda db: db.execute("PRAGMA max_page_count = 30"))
    for folder in ("volume", "larger"):
        with pytest.raises(HistoryError, match="disk is full"):
            history.move_to(tmp_path / folder)
    monkeypatch.undo()
    history.thin(T0)
    assert_merged(tmp_path, "larger")
    assert history.meters() == bytes(200_000)


def test_a_damaged_history_is_not_merged_into_a_whole_one(tmp_path):
    history = two_histories(tmp_path)
    (tmp_path / "head" / FILE).write_bytes(b"damaged" * 100)
    history.move_to(tmp_path / "volume")
    [kept] = (tmp_path / "head").glob("history-damaged-*")
    assert kept.read_bytes() == b"damaged" * 100
    assert query(tmp_path / "volume")["energy_kwh"] == 3
    assert kept.name in history.warnings[0]


def test_a_move_to_another_name_of_the_same_folder_doubles_nothing(tmp_path):
    history = written(tmp_path / "state", uses=[use("a", 0, 60, 1)])
    (tmp_path / "link").symlink_to(tmp_path / "state")
    history.move_to(tmp_path / "link")
    assert kwh_by(tmp_path / "state", "job") == {"a": 1}


def test_one_long_use_fills_the_same_buckets_as_its_parts(tmp_path):
    """The benchmark relies on this."""
    starts_s = range(DAY - HOUR + 30, DAY + HOUR + 30, 10)
    written(tmp_path / "parts", uses=[use("a", start_s, start_s + 10, 1) for start_s in starts_s])
    written(tmp_path / "whole", uses=[use("a", starts_s.start, starts_s.stop, len(starts_s))])
    for table in ("uses", "totals"):
        parts = sql(tmp_path / "parts", f"SELECT * FROM {table}")
        whole = sql(tmp_path / "whole", f"SELECT * FROM {table}")
        assert parts == [approx(row, rel=1e-12) for row in whole]
