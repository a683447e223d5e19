import json
import math
import random

import pytest
from pytest import approx

from raypower.report.history.entries import IDLE, UNMANAGED, Batch, BudgetChange, SavingEntry
from raypower.report.history.queries import BY
from raypower.report.history.store import HistoryError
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

INDIA = [(0, 19_800)]


def test_no_file_gives_an_empty_result_and_creates_nothing(tmp_path):
    for by in BY:
        result = query(tmp_path / "missing", by=by)
        assert (result["energy_kwh"], result["rows"], result["windows"]) == (0, [], [])
    assert not list(tmp_path.iterdir())


def test_teams_and_groups_have_their_jobs_energy_and_other_gpus_have_their_own_rows(tmp_path):
    uses = [use("a", 0, 60, 1, group="r0"), use("a", 0, 60, 2, group="r1"), use("b", 0, 60, 4)]
    uses += [use("c", 0, 60, 8), use(IDLE, 0, 60, 16, group="r0"), use(UNMANAGED, 0, 60, 32)]
    written(tmp_path, jobs=[job("a", "nlp"), job("b", "nlp"), job("c")], uses=uses)
    assert kwh_by(tmp_path, "job") == {"a": 3, "b": 4, "c": 8, IDLE: 16, UNMANAGED: 32}
    assert kwh_by(tmp_path, "team") == {"nlp": 7, None: 8, IDLE: 16, UNMANAGED: 32}
    assert kwh_by(tmp_path, "group") == {"r0": 17, "r1": 2, None: 44}


def test_a_team_cannot_hide_among_the_idle_gpus(tmp_path):
    written(tmp_path, jobs=[job("a", IDLE)], uses=[use("a", 0, 60, 1), use(IDLE, 0, 60, 2)])
    rows = query(tmp_path, by="team")["rows"]
    assert [(row["kind"], row["energy_kwh"]) for row in rows] == [("idle", 2), ("jobs", 1)]


@pytest.mark.parametrize(("age_days", "resolution_s"), [(0, 60), (3, 900), (20, HOUR), (99, DAY)])
def test_a_short_job_is_prorated_within_the_time_that_it_ran(tmp_path, age_days, resolution_s):
    thin_fully(written(tmp_path, uses=[use("a", 4210, 4270, 6)]), age_days * DAY)
    assert kwh_by(tmp_path, "job", 4000, 4271) == approx({"a": 6})
    assert kwh_by(tmp_path, "job", 4250, 5000) == approx({"a": 2})
    assert kwh_by(tmp_path, "job", 4270, 5000) == kwh_by(tmp_path, "job", 0, 4210) == {}
    assert query(tmp_path, 4000, 4271)["resolution_s"] == resolution_s


def test_any_range_has_one_total_under_every_by_and_at_every_age(tmp_path):
    """Each user draws evenly, so prorating is exact. The uses are written out of order."""
    rng = random.Random(0)
    spans = {f"j{i}": sorted(rng.uniform(0, 4 * DAY) for _ in "ab") for i in range(6)}
    uses = []
    for user, (start_s, end_s) in spans.items():
        cuts_s = sorted([start_s, end_s, *(rng.uniform(start_s, end_s) for _ in range(5))])
        uses += [
            use(user, cuts_s[i], cuts_s[i + 1], (cuts_s[i + 1] - cuts_s[i]) / HOUR)
            for i in range(6)
        ]
    rng.shuffle(uses)
    history = written(tmp_path, uses=uses[:18])
    history.write(Batch(uses=uses[18:]))
    for now_days in (0, 3.5, 18, 96, 500):
        thin_fully(history, now_days * DAY)
        for _ in range(8):
            since_s, until_s = sorted(rng.uniform(-HOUR, 4.2 * DAY) for _ in "ab")
            overlaps_s = (min(end, until_s) - max(start, since_s) for start, end in spans.values())
            true_kwh = sum(max(0, overlap_s) for overlap_s in overlaps_s) / HOUR
            for by in BY:
                result = query(tmp_path, since_s, until_s, by, utc_offsets=INDIA)
                assert result["energy_kwh"] == approx(true_kwh)
                assert sum(row["energy_kwh"] for row in result["rows"]) == approx(true_kwh)


@pytest.mark.parametrize("age_days", [0, 20, 500])
def test_local_days_are_exact_at_a_half_hour_offset_however_old(tmp_path, age_days):
    midnight_s = 18.5 * HOUR
    uses = [use("a", midnight_s - 600, midnight_s, 1), use("a", midnight_s, midnight_s + 600, 5)]
    thin_fully(written(tmp_path, uses=uses), age_days * DAY)
    assert kwh_by(tmp_path, "day", utc_offsets=INDIA) == approx({"2026-03-02": 1, "2026-03-03": 5})
    assert kwh_by(tmp_path, "day") == approx({"2026-03-02": 6})


def test_a_saving_adds_up_over_epochs_and_is_prorated_by_energy(tmp_path):
    savings = [SavingEntry("a", epoch, 2 * KWH, 1 * KWH, 3 * KWH) for epoch in (1, 2)]
    savings.append(SavingEntry("b", 1, 1 * KWH, -1 * KWH, 3 * KWH))
    uses = [use("a", 0, 60, 30), use("a", 60, 120, 10), use("b", 0, 120, 20), use("c", 0, 120, 40)]
    written(tmp_path, uses=uses, savings=savings)
    result = query(tmp_path, 60, 120)
    rows = {row["job"]: row for row in result["rows"]}
    keys = ("saved_kwh", "saved_low_kwh", "saved_high_kwh", "saving_inconclusive")
    assert [rows["a"][key] for key in keys] == [1, 0.5, 1.5, False]
    assert [rows["b"][key] for key in keys] == [0.5, -0.5, 1.5, True]
    assert [rows["c"][key] for key in keys] == [None] * 4
    assert (result["saved_kwh"], result["saving_coverage"]) == (1.5, 0.5)


def test_simulated_energy_is_labelled_and_never_added_to_real_energy(tmp_path):
    written(tmp_path, uses=[use("sim", 0, 120, 2, is_simulated=True), use("real", 60, 120, 5)])
    for by in BY:
        mixed = query(tmp_path, by=by)
        assert (mixed["energy_kwh"], mixed["simulated"]) == (5, False)
        assert [row["energy_kwh"] for row in mixed["rows"] + mixed["simulated_rows"]] == [5, 2]
        alone = query(tmp_path, 0, 60, by)
        assert (alone["energy_kwh"], alone["simulated"], alone["simulated_rows"]) == (1, True, [])


def test_estimates_and_unread_time_are_shown_until_they_are_corrected(tmp_path):
    uses = [use("a", 0, HOUR, 4, estimated_j=KWH), use("a", HOUR, 2 * HOUR, math.nan)]
    history = written(tmp_path, uses=uses)
    keys = ("energy_kwh", "estimated_share", "unread_gpu_hours", "gpu_hours")
    assert [query(tmp_path)[key] for key in keys] == approx([4, 0.25, 1, 2])
    history.write(Batch(uses=[use("a", 0, HOUR, -0.5, estimated_j=-KWH, gpu_s=0)]))
    assert [query(tmp_path)[key] for key in keys] == approx([3.5, 0, 1, 2])


def test_a_use_of_no_length_or_across_a_step_back_of_the_clock_is_counted(tmp_path):
    written(tmp_path, uses=[use("a", 60, 60, 1), use("b", 90, 30, 2, gpu_s=10)])
    assert kwh_by(tmp_path, "job", 60, 61) == approx({"a": 1, "b": 2 / 60})
    assert kwh_by(tmp_path, "job", 0, 60) == approx({"b": 1})


def test_a_job_keeps_its_start_and_gpus_when_a_later_coordinator_knows_neither(tmp_path):
    history = written(tmp_path, jobs=[job("a")], uses=[use("a", 0, 60, 1)])
    history.write(Batch(jobs=[job("a", gpus=0, started_s=T0 + 50, ended_s=T0 + 60)]))
    [row] = query(tmp_path)["rows"]
    assert (row["gpus"], row["started_s"], row["ended_s"]) == (8, T0, T0 + 60)


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "0012", "1e5", "équipe\n'\"", ""])
def test_any_name_comes_back_as_it_was(tmp_path, name):
    change = BudgetChange(T0, name, name, name)
    uses = [use(name, 0, 60, 1, group=name)]
    written(tmp_path, jobs=[job(name, name)], uses=uses, changes=[change])
    for by in ("job", "team", "group"):
        assert kwh_by(tmp_path, by) == {name: 1}
    assert json.loads(json.dumps(query(tmp_path)))["changes"] == [change._asdict()]


def test_a_window_adds_up_its_epochs_and_shows_the_time_that_nobody_watched(tmp_path):
    first = window(watched_s=1000, energy_j=1800 * 1000, until_s=None)
    second = window(epoch=2, complied_s=T0 + 1700, watched_s=2000, unmeasured_s=1000, peak_w=1950)
    never_begun = window(id="w2", until_s=T0 - 5, is_cancelled=True)
    written(tmp_path, windows=[first, second._replace(energy_j=1900 * 1000), never_begun])
    [kept] = query(tmp_path, -60, 60)["windows"]
    keys = ("time_to_comply_s", "over_s", "not_in_force_s", "unmeasured_s", "unwatched_s")
    assert [kept[key] for key in keys] == [4, 6, 8 + 600, 1000, 600]
    assert (kept["status"], kept["mean_w"], kept["peak_w"]) == ("ended", 1850, 2100)
    assert query(tmp_path, HOUR, DAY)["windows"] == query(tmp_path, -60, 0)["windows"] == []


def test_a_window_that_was_never_measured_is_not_said_to_have_been_kept(tmp_path):
    unseen = window(complied_s=None, unmeasured_s=HOUR, over_s=0, energy_j=0, peak_w=None)
    written(tmp_path, windows=[unseen])
    [kept] = query(tmp_path)["windows"]
    assert [kept[key] for key in ("time_to_comply_s", "over_s", "mean_w", "peak_w")] == [None] * 4


def test_a_level_has_its_means_over_the_time_for_which_each_was_known(tmp_path):
    samples = [
        sample("cluster", 0, 15, 2000, 1900, 1000),
        sample("cluster", 15, 30, 1000, 900, 800),
    ]
    samples += [sample("cluster", 30, 120, None, 900, None), sample("group:r0", 0, 60, 5, 5, 5)]
    samples += [sample("node:abcdef", 0, 300, None, 700, 650, host="gpu-1")]
    history = written(tmp_path, levels=samples)
    keys = ("limit_w", "caps_w", "power_w", "peak_w", "unmeasured_s")

    def series(level):
        return [[row[key] for key in keys] for row in query(tmp_path, level=level)["levels"]]

    assert series("cluster") == [[1500, 1150, 900, 1000, 30], [None, 900, None, None, 60]]
    assert series("node:gpu-1") == series("node:abc") == [[None, 700, 650, 650, 0]]
    assert len(series("levels")) == 3
    thin_fully(history, 20 * DAY)
    assert series("cluster") == [[1500, 1025, 900, 1000, 90]]
    with pytest.raises(HistoryError, match="no level 'group:r1'"):
        series("group:r1")
