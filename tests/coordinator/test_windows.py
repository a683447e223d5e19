"""Budget windows, on two nodes whose four GPUs are found at 650 W. A beat takes half a second."""

import pytest

from raypower import ConfigError
from raypower.config import ClusterConfig
from raypower.coordinator.budget_view import cluster_budgets
from raypower.coordinator.levels import LevelIndex, levels_of
from raypower.coordinator.store import Member, SavedFile
from raypower.coordinator.window_view import budgets_under
from raypower.protocol.commands import CancelWindow, SetBudget, SetWindow
from tests.rig import Rig

FAST = {"mode": "gpu-realloc"}


def up(**settings):
    rig = Rig()
    rig.do.up({"cap_others_on": "all"} | settings)
    rig.beat(12)
    return rig


def window(rig, watts, level="cluster", in_s=None, **terms):
    from_s = None if in_s is None else rig.wall_clock() + in_s
    return rig.do.run(SetWindow(level, watts, from_s=from_s, **terms))["window"]


def run_until(rig, time_s):
    while rig.wall_clock() + 0.5 <= time_s:
        rig.beat()


def cluster(rig):
    budget = rig.state()["budgets"][0]
    return budget["limit_w"], budget["status"]


def changes(rig):
    return [(change.level, change.change.split(":")[0]) for change in rig.arbiter.budget_changes]


@pytest.mark.parametrize("standing_w", [None, 2400])
def test_a_window_is_in_force_by_its_start_and_ends_by_itself(standing_w):
    rig = up(budget_w=standing_w)
    rig.start(gpus=[0, 1], **FAST)
    before_w = rig.total_w()
    own = window(rig, 1600, in_s=30, for_s=20)
    run_until(rig, own["from_s"] - 11)
    assert (rig.total_w(), rig.state()["windows"][0]["phase"]) == (before_w, "scheduled")
    run_until(rig, own["from_s"])
    assert cluster(rig) == (1600, "in-force")
    rig.totals_w[:] = [rig.total_w()]
    run_until(rig, own["until_s"] - 0.1)
    assert max(rig.totals_w) <= 1600
    rig.beat(8)
    assert (rig.total_w(), cluster(rig)[0], rig.state()["windows"]) == (before_w, standing_w, [])
    steps = [f"window {own['id']} {step}" for step in ("is set", "begins", "ends")]
    assert changes(rig)[-3:] == [("cluster", step) for step in steps]


def test_the_caps_follow_both_ramps_and_are_never_above_them():
    rig = up()
    own = window(rig, "50%", in_s=70, for_s=10, ramp_s=50)
    seen_w = set()
    while rig.state()["windows"]:
        rig.beat()
        away_s = max(own["from_s"] - rig.wall_clock(), rig.wall_clock() - own["until_s"], 0)
        assert rig.total_w() <= 1300 + 1300 * away_s / 50
        seen_w.add(rig.total_w())
    assert seen_w >= {2340, 2080, 1820, 1560, 1300}
    assert len(changes(rig)) == 3


def test_a_ramp_with_no_start_begins_now_and_one_that_is_too_near_is_steeper():
    rig = up()
    own = window(rig, 1600, ramp_s=300, for_s=60)
    assert (own["from_s"] - rig.wall_clock(), own["phase"]) == (300, "ramping-down")
    assert own["until_s"] - own["from_s"] == 60
    answer = rig.do.run(SetWindow("cluster", 1600, from_s=rig.wall_clock() + 40, ramp_s=300))
    assert answer["notes"] == ["the start is too near for the whole ramp down, which takes 40 s"]
    assert cluster(rig)[0] > 2000


def test_the_lowest_limit_wins_and_a_cancelled_window_leaves_the_next():
    rig = up(budget_w=2400)
    shallow = window(rig, 2000)
    deep = window(rig, 1600)
    assert cluster(rig)[0] == 1600
    rig.do.run(CancelWindow(deep["id"]))
    assert cluster(rig)[0] == 2000
    rig.do.budget("cluster", 1800)
    assert cluster(rig)[0] == 1800
    rig.do.budget("cluster", None)
    assert cluster(rig)[0] == 2000
    with pytest.raises(ConfigError, match=f"no window has the id 'x'; there are: {shallow['id']}"):
        rig.do.run(CancelWindow("x"))


@pytest.mark.parametrize(
    ("level", "caps_w"),
    [
        ("group:r0", [250] * 4),
        ("node:host1", [650, 650, 500, 500]),
        ("job:j", [500] * 2 + [650] * 2),
    ],
)
def test_any_level_takes_a_window_which_a_new_coordinator_keeps_from_its_first_grant(level, caps_w):
    rig = up()
    if level == "job:j":
        rig.start(gpus=[0, 1], **FAST)
    own = window(rig, 1000, level, for_s=30)
    rig.beat(8)
    assert rig.caps_w() == caps_w
    rig.totals_w[:] = [rig.total_w()]
    rig.restart_coordinator()
    rig.beat(30)
    assert (max(rig.totals_w), changes(rig)) == (sum(caps_w), [])
    [saved] = rig.arbiter.saved.windows
    [budget] = budgets_under(rig.arbiter, saved, cluster_budgets(rig.arbiter))
    assert (budget["limit_w"], budget["status"]) == (1000, "in-force")
    run_until(rig, own["until_s"] + 4)
    assert rig.caps_w() == [650] * 4


def test_a_window_survives_up_and_ends_with_down():
    rig = up(budget_w=2400)
    own = window(rig, 1600)
    rig.do.up({"budget_w": 2500, "cap_others_on": "all"})
    assert cluster(rig)[0] == 1600
    rig.restart_coordinator()
    rig.do.up(None, keep=True)
    assert cluster(rig)[0] == 1600
    rig.store.full = True
    rig.do.restore(force=True)
    assert changes(rig) == [
        ("cluster", f"window {own['id']} is cancelled"),
        ("cluster", "2500 W -> none"),
    ]
    rig.restart_coordinator()
    assert rig.state()["windows"] == []


def test_a_new_head_node_finds_the_windows_in_the_state_folder(tmp_path):
    rig = Rig()
    config = {"cap_others_on": "all", "state_dir": str(tmp_path / "volume")}
    for head in ("old", "new"):
        rig.store = SavedFile(tmp_path / head)
        rig.restart_coordinator()
        rig.do.up(config)
        if head == "old":
            window(rig, 1600)
    assert cluster(rig)[0] == 1600


def test_a_clock_that_is_set_back_lifts_no_cut_and_one_set_forward_ends_it():
    rig = up()
    window(rig, 1600, in_s=600, for_s=600)
    rig.wall_offset_s += 700
    rig.beat(8)
    assert rig.total_w() == 1600
    rig.wall_offset_s -= 3600
    rig.restart_coordinator()
    rig.beat(20)
    assert (rig.total_w(), cluster(rig)) == (1600, (1600, "in-force"))
    rig.wall_offset_s += 7200
    rig.beat(8)
    assert rig.total_w() == 2600


def test_an_idle_nodes_agent_is_started_before_the_cut():
    rig = up()
    own = window(rig, 1600, in_s=100)
    run_until(rig, own["from_s"] - 75)
    assert not any(node.is_needed for node in rig.nodes)
    run_until(rig, own["from_s"] - 60)
    assert all(node.is_needed for node in rig.nodes)


def test_the_others_make_up_on_time_for_an_idle_node_that_does_not_answer():
    rig = up()
    rig.frozen.add(1)
    own = window(rig, 2000, in_s=100)
    run_until(rig, own["from_s"])
    assert (rig.caps_w(), cluster(rig)) == ([350, 350, 650, 650], (2000, "in-force"))


@pytest.mark.parametrize(
    ("settings", "level", "wall", "limit_w"),
    [
        ({}, "cluster", False, 1950),
        ({"budget_w": 2400}, "cluster", False, 1800),
        ({"budget_w": 2400, "node_overhead_w": 800}, "cluster", True, 1400),
        ({}, "node:host0", False, 975),
    ],
)
def test_a_percentage_is_of_the_standing_limit_or_else_the_caps_found(
    settings, level, wall, limit_w
):
    rig = up(**settings)
    window(rig, 1000)
    rig.beat(8)
    assert window(rig, "75%", level, wall=wall)["limit_w"] == limit_w
    assert "75% of the" in rig.do.budget(level, "75 %", wall)["notes"][0]
    assert rig.arbiter.administration.levels_named(level)[0].standing_w == limit_w


@pytest.mark.parametrize(
    ("watts", "terms", "cause"),
    [
        (1600, {"in_s": -7200}, "start is 2 h in the past"),
        (1600, {"until_s": 1_800_000_000.0}, "end is 7 s in the past.*give the day too"),
        (1600, {"for_s": 0.0}, "is empty.*give a later end"),
        (1600, {"until_s": 1_800_000_100.0, "ramp_s": 600.0}, "not after its ramp down"),
        (1600, {"until_s": 1.9e9, "for_s": 5.0}, "not both"),
        (1600, {"for_s": 1e12}, "ten years"),
        (1600, {"wall": True}, "needs node_overhead_w"),
        (1600, {"level": "group:x"}, "no group is named 'x'"),
        (1600, {"level": "job:x"}, "no running job"),
        (700, {}, "below the 800 W that its 4 GPUs need"),
        ("-30%", {}, "to lower the limit by 30%, give 70%"),
        ("x%", {}, "should be a percentage"),
        (None, {}, "needs a limit"),
    ],
)
def test_an_impossible_window_is_refused_with_the_cause(watts, terms, cause):
    rig = up()
    with pytest.raises(ConfigError, match=cause):
        window(rig, watts, **terms)
    assert rig.state()["windows"] == []


def test_a_window_is_saved_before_it_is_acknowledged_and_ends_on_a_full_disk():
    rig = up()
    window(rig, 1600, for_s=5)
    rig.store.full = True
    with pytest.raises(ConfigError, match="could not be saved"):
        window(rig, 1200)
    rig.beat(20)
    assert (rig.total_w(), rig.state()["windows"]) == (2600, [])


def test_a_percentage_of_caps_that_are_not_known_is_refused():
    rig = up()
    rig.restart_coordinator()
    with pytest.raises(ConfigError, match="have not all been read"):
        rig.do.budget("cluster", "70%")


def test_a_window_that_cannot_be_reached_says_so_ahead():
    own = window(up(cap_others_on=["host0"]), 1500, in_s=3600)
    assert own["shortfall_w"] == 200
    assert "2 GPUs have no raypower job in control" in own["why"][0]


def test_a_jobs_window_never_raises_its_budget_and_holds_in_its_next_attempt():
    rig = Rig()
    job = rig.start(max_cap_w=700, **FAST)
    window(rig, 2750, "job:j")
    rig.train(20)
    assert rig.total_w() <= 2600
    window(rig, "50%", "job:j")
    job.end()
    job.begin()
    assert (job.verdict.controlled, 1295 < rig.total_w() <= 1300) == (True, True)
    job.word.outcome = "finished"
    rig.beat(2)
    assert rig.state()["windows"] == []


def test_a_job_whose_probe_fails_keeps_control_until_its_window_has_ended():
    rig = Rig()
    job = rig.start(**FAST)
    own = window(rig, 2000, "job:j", in_s=15, for_s=5)
    job.post(0, problem="the probe failed")
    run_until(rig, own["from_s"])
    assert rig.total_w() == 2000
    run_until(rig, own["until_s"] + 4)
    assert rig.total_w() == 2600


def test_observe_mode_says_which_budgets_it_ends():
    rig = Rig()
    rig.start(budget_w=2400, **FAST)
    own = window(rig, 2000, "job:j", in_s=600)
    assert "notes" not in rig.do.mode("j", "gpu-red")
    [note] = rig.do.mode("j", "observe")["notes"]
    assert f"ends the job's budget of 2400 W and its window {own['id']} of 2000 W" in note
    assert ("job:id-j", "2400 W -> none") in changes(rig)
    assert rig.state()["windows"] == []
    assert "notes" not in rig.do.mode("j", "observe")
    with pytest.raises(ConfigError, match="is in observe mode"):
        window(rig, 2000, "job:j")


@pytest.mark.parametrize("level", ["cluster", "job:j"])
def test_only_a_forced_window_cuts_a_paused_job_which_then_gets_its_caps_back(level):
    rig = up() if level == "cluster" else Rig()
    job = rig.start(budget_w=2400, **FAST)
    rig.train(30)
    rig.do.pause("j")
    rig.beat(4)
    paused_w = rig.caps_w()
    assert "paused" in window(rig, 1800, level, for_s=5)["why"][0]
    rig.beat(6)
    assert rig.caps_w() == paused_w
    assert window(rig, 2000, level, for_s=10, force=True)["why"] == []
    rig.train(8)
    assert (1990 < rig.total_w() <= 2000, job.state["phase"]) == (True, "paused")
    rig.train(6)
    assert (rig.caps_w(), job.state["phase"]) == (paused_w, "paused")


@pytest.mark.parametrize("level", ["cluster", "job:j"])
def test_a_forced_standing_budget_cuts_a_paused_job_once_even_across_a_restart(level):
    rig = up()
    job = rig.start(**FAST)
    rig.do.pause("j")
    rig.do.run(SetBudget(level, 2000, force=True))
    rig.restart_coordinator()
    rig.beat(20)
    assert (rig.caps_w(), job.state["phase"]) == ([500] * 4, "paused")
    assert rig.arbiter.saved.forced == []
    rig.do.budget(level, 1600)
    rig.beat(8)
    assert rig.caps_w() == [500] * 4
    rig.do.resume("j")
    rig.beat(8)
    assert rig.caps_w() == [400] * 4


@pytest.mark.parametrize("command", [SetBudget, SetWindow])
@pytest.mark.parametrize(
    ("level", "watts", "is_paused", "force", "shortfall_w"),
    [
        ("cluster", 1500, False, False, 0),
        ("cluster", 1500, True, False, 200),
        ("cluster", 1500, True, True, 0),
        ("job:a", 500, False, False, 0),
        ("job:a", 500, True, False, 150),
        ("job:a", 500, True, True, 0),
    ],
)
def test_a_dry_run_changes_nothing_and_foretells_the_cut(
    command, level, watts, is_paused, force, shortfall_w
):
    rig = up(cap_others_on=[])
    rig.start("a", gpus=[0], **FAST)
    rig.start("b", gpus=[1, 2], priority=1, **FAST)
    if is_paused:
        rig.do.pause("a")
    saved = rig.store.content
    preview = rig.do.run(command(level, watts, force=force, dry_run=True))["dry_run"]
    rig.beat(4)
    assert (rig.store.content, rig.caps_w(), changes(rig)) == (saved, [650] * 4, [])
    assert [(p["name"], p["now_w"]) for p in preview["parties"]] == [
        ("a", 650),
        ("b", 1300),
        ("others", 650),
    ]
    assert (preview["shortfall_w"], bool(preview["why"])) == (shortfall_w, shortfall_w > 0)
    rig.do.run(command(level, watts, force=force))
    rig.beat(8)
    a, *b, other = rig.caps_w()
    assert [p["after_w"] for p in preview["parties"]] == pytest.approx([a, sum(b), other], abs=2)


def test_the_schedule_is_due_from_each_step_of_a_window_until_the_next_tick():
    rig = up()
    schedule = rig.arbiter.schedule
    window(rig, 1600, in_s=100, for_s=100, ramp_s=20)
    due = []
    for _ in range(25):
        rig.wall_offset_s += 10
        before = cluster(rig)[0]
        due.append(schedule.is_due())
        rig.arbiter.tick(rig.now_s)
        assert (due[-1], schedule.is_due()) == (cluster(rig)[0] != before, False)
    assert sum(due) == 4


def paused_under_an_unforced_window(level):
    rig = up()
    rig.start(**FAST)
    rig.do.pause("j")
    window(rig, 1600, level, for_s=600)
    rig.beat(10)
    return rig


@pytest.mark.parametrize("level", ["cluster", "job:j"])
@pytest.mark.parametrize("command", [SetBudget, SetWindow])
@pytest.mark.parametrize(("watts", "cap_w"), [(2600, 650), (2400, 600)])
def test_force_cuts_a_paused_job_only_as_far_as_the_forced_limit(level, command, watts, cap_w):
    rig = paused_under_an_unforced_window(level)
    preview = rig.do.run(command(level, watts, force=True, dry_run=True))["dry_run"]
    rig.do.run(command(level, watts, force=True))
    rig.beat(20)
    assert (rig.caps_w(), rig.arbiter.saved.forced) == ([cap_w] * 4, [])
    assert (preview["parties"][0]["after_w"], preview["shortfall_w"]) == (watts, watts - 1600)
    assert "paused" in preview["why"][0]
    assert "paused" in rig.state()["windows"][0]["why"][0]


def test_a_forced_standing_budget_that_already_fits_takes_no_share_of_a_paused_job():
    rig = up()
    rig.start("a", gpus=[0, 1], **FAST)
    rig.start("b", gpus=[2, 3], **FAST)
    rig.do.pause("a")
    window(rig, 1600)
    rig.beat(10)
    preview = rig.do.run(SetBudget("cluster", 2000, force=True, dry_run=True))["dry_run"]
    assert [party["after_w"] for party in preview["parties"]] == [1300, 400]
    rig.do.run(SetBudget("cluster", 2000, force=True))
    rig.beat(10)
    assert rig.caps_w() == [650, 650, 200, 200]


@pytest.mark.parametrize(
    ("earlier", "level", "watts", "is_paused"),
    [
        ({"watts": 500, "level": "job:a"}, "cluster", 1800, False),
        ({"watts": 1000, "level": "node:host0", "force": True}, "cluster", 1800, True),
        ({"watts": 900, "level": "job:a", "force": True}, "cluster", 1800, True),
        ({"watts": 1800}, "job:a", 700, False),
    ],
)
def test_a_dry_run_counts_the_other_windows_that_apply_at_its_start(
    earlier, level, watts, is_paused
):
    rig = up()
    rig.start("a", gpus=[0, 1], **FAST)
    rig.start("b", gpus=[2, 3], **FAST)
    if is_paused:
        rig.do.pause("a")
    window(rig, in_s=20, **earlier)
    asked = SetWindow(level, watts, from_s=rig.wall_clock() + 40, dry_run=True)
    preview = rig.do.run(asked)["dry_run"]
    run_until(rig, window(rig, watts, level, in_s=40)["from_s"])
    sums_w = [sum(rig.caps_w()[:2]), sum(rig.caps_w()[2:])]
    assert [party["after_w"] for party in preview["parties"]] == pytest.approx(sums_w, abs=2)


def test_a_window_and_a_dry_run_are_in_doubt_while_a_node_has_not_listed_its_gpus():
    rig = Rig(nodes=3)
    rig.frozen.add(2)
    rig.do.up({"cap_others_on": "all"})
    rig.beat(30)
    preview = rig.do.run(SetBudget("cluster", 1600, dry_run=True))["dry_run"]
    for result in (preview, window(rig, 1600)):
        assert "1 nodes have not yet listed their GPUs" in result["why"][0]
    assert window(rig, 1000, "node:host0")["why"] == []


def test_a_window_at_the_wall_shows_the_gpu_watts_that_the_nodes_of_today_leave():
    rig = Rig(nodes=3)
    rig.gone.add(2)
    rig.do.up({"cap_others_on": "all", "node_overhead_w": 800})
    rig.beat(12)
    assert window(rig, 4000, wall=True)["limit_w"] == 2400
    rig.gone.clear()
    rig.beat(20)
    [own] = rig.state()["windows"]
    assert (own["limit_w"], own["wall_limit_w"], cluster(rig)[0]) == (1600, 4000, 1600)


def test_a_window_that_a_clock_once_ahead_has_begun_is_warned_of():
    rig = up()
    own = window(rig, 1600, in_s=86400, for_s=3600)
    rig.wall_offset_s += 86400
    rig.beat(2)
    assert rig.state()["coordinator"]["warnings"] == []
    rig.wall_offset_s -= 86400
    [warning] = rig.state()["coordinator"]["warnings"]
    assert f"window {own['id']} cuts ahead of its time" in warning


def test_levels_are_found_by_a_hosts_name_or_by_the_start_of_a_nodes_id():
    members = {
        key: Member(host=host, group="r", most_w={key: 700.0}, node=key)
        for key, host in (("abcdef01", "h"), ("abcdef02", "h"), ("12345678", "k"))
    }
    index = LevelIndex(levels_of(ClusterConfig(), members), members)
    names = ("cluster", "group:r", "node:h", "node:abcdef", "node:abcdef02", "node:abcde", "job:h")
    assert [index.places(name) for name in names] == [[0], [1], [2, 3], [2, 3], [3], [], []]
