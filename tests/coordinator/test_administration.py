"""An administrator's budgets, on four nodes in the racks r0 and r1."""

import pytest

from raypower import ConfigError
from raypower.coordinator.store import Saved, SavedFile
from raypower.keeper.rules import Rules
from raypower.protocol.keeper import Request
from tests.fakes import MemoryStore
from tests.rig import Rig

FAST = {"mode": "gpu-realloc"}


def up(**settings):
    rig = Rig(nodes=4)
    rig.do.up({"cap_others_on": "all"} | settings)
    rig.beat(12)
    rig.totals_w.clear()
    return rig


def level(rig, name=None):
    return next(budget for budget in rig.state()["budgets"] if budget["name"] == name)


def test_idle_gpus_are_counted_and_capped_only_where_opted_in():
    rig = up(budget_w=4000, cap_others_on=["r1"])
    assert rig.caps_w() == [650] * 4 + [350] * 4
    assert level(rig)["status"] == "in-force"
    rig.do.budget("cluster", "3 kW")
    rig.beat(6)
    assert (level(rig)["status"], level(rig)["shortfall_w"]) == ("pending", 400)
    assert "4 GPUs have no raypower job in control" in " ".join(level(rig)["why"])


def test_agents_leave_idle_nodes_and_the_caps_stay():
    rig = up(budget_w=4000)
    rig.beat(100)
    assert not any(node.is_needed for node in rig.nodes)
    assert rig.caps_w() == [500] * 8


def test_a_level_in_wall_watts_shows_both():
    rig = up(node_overhead_w=1000, groups={"r0": {"wall_w": "4 kW"}})
    assert (level(rig, "r0")["limit_w"], level(rig, "r0")["wall_limit_w"]) == (2000, 4000)
    assert rig.caps_w() == [500] * 4 + [650] * 4


def test_a_job_takes_the_idle_gpus_watts_and_its_end_breaks_no_budget():
    rig = up(budget_w=3200)
    job = rig.start(**FAST)
    rig.train(40)
    assert sum(rig.caps_w()[:4]) > 2300
    [loan] = level(rig)["loans"]
    assert (loan["from"], loan["to"]) == ("others", "id-j")
    job.end()
    rig.beat(6)
    assert max(rig.totals_w) <= 3200
    assert rig.caps_w() == pytest.approx([400] * 8, abs=10)


def test_watts_that_a_tight_rack_makes_useless_go_to_another_job():
    rig = up(budget_w=4000, nodes={"host1": {"budget_w": 700}})
    rig.start("tight", range(4), **FAST)
    rig.start("free", range(4, 8), **FAST)
    rig.train(80)
    assert max(rig.totals_w) <= 4000
    assert sum(rig.caps_w()[2:4]) <= 700
    assert sum(rig.caps_w()[4:]) > 2300


def test_priority_wins_down_to_the_other_jobs_guarantee():
    rig = up(budget_w=3600)
    rig.start("low", range(4), **FAST, min_budget_w=1400)
    rig.start("high", range(4, 8), **FAST, priority=1)
    rig.train(60)
    assert sum(rig.caps_w()[:4]) == pytest.approx(1400, abs=5)
    assert sum(rig.caps_w()[4:]) == pytest.approx(2200, abs=5)


def test_a_new_coordinator_keeps_the_acknowledged_budget_and_moves_no_cap():
    rig = up(budget_w=5000)
    rig.start("a", range(4), **FAST, warmup_steps=20)
    rig.start("b", range(4, 6), mode="gpu-red", warmup_steps=20)
    rig.do.budget("cluster", 3400)
    rig.train(100)
    rig.totals_w.clear()
    rig.restart_coordinator()
    rig.train(15)
    assert (level(rig)["limit_w"], level(rig)["status"], rig.totals_w) == (3400, "in-force", [])


def test_a_silent_node_keeps_its_watts_until_it_is_declared_gone():
    rig = up(budget_w=4000, forget_after_s=20)
    rig.gone.add(3)
    rig.beat(30)
    assert rig.caps_w() == [500] * 8
    rig.beat(20)
    assert rig.caps_w()[:6] == [650] * 6


def test_a_cut_goes_around_a_frozen_agent():
    rig = up(budget_w=4400)
    rig.start("a", range(8), **FAST)
    rig.frozen.add(0)
    rig.do.budget("cluster", 3300)
    rig.beat(6)
    assert level(rig)["shortfall_w"] == 2 * 550 + 6 * 412 - 3300
    rig.beat(20)
    assert (level(rig)["status"], rig.caps_w()[:2]) == ("in-force", [550, 550])


def test_an_impossible_budget_or_an_unknown_level_is_refused():
    rig = up(budget_w=4000)
    with pytest.raises(ConfigError, match="700 W for the GPUs of group:r0 is below the 800 W"):
        rig.do.budget("group:r0", 700)
    with pytest.raises(ConfigError, match="no group is named 'r9'; there are: r0, r1"):
        rig.do.budget("group:r9", 7000)
    with pytest.raises(ConfigError, match="wall_w needs node_overhead_w"):
        rig.do.budget("cluster", 9000, wall=True)


def test_ending_a_budget_says_by_how_much_it_will_be_exceeded_and_needs_force():
    rig = up(budget_w=4000)
    with pytest.raises(ConfigError, match=r"cluster will exceed its budget by 1200 W.*--force"):
        rig.do.restore(force=False)
    assert "raises its caps by 300 W" in rig.hosts[0].ask(Request(restore=True)).error
    rig.hosts[0].ask(Request(restore=True, force=True))
    rig.now_s += 900
    rig.beat(12)
    assert rig.caps_w() == [650] * 2 + [450] * 6


def test_the_state_is_found_again_in_the_folder_that_the_administrator_chose(tmp_path):
    rig = Rig()
    rig.store = SavedFile(tmp_path / "home")
    rig.restart_coordinator()
    rig.do.up({"budget_w": 2000, "state_dir": str(tmp_path / "volume")})
    rig.do.budget("cluster", 1900)
    rig.store = SavedFile(tmp_path / "home")
    rig.restart_coordinator()
    assert level(rig)["limit_w"] == 1900
    rig.store = SavedFile(tmp_path / "new-head")
    rig.restart_coordinator()
    rig.do.up({"budget_w": 2000, "state_dir": str(tmp_path / "volume")})
    assert level(rig)["limit_w"] == 1900


def test_damaged_saved_budgets_are_named_and_kept(tmp_path):
    (tmp_path / "coordinator.json").write_text('{"budget_id": ')
    rig = Rig()
    rig.store = SavedFile(tmp_path)
    rig.restart_coordinator()
    assert "cannot read the saved budgets" in rig.state()["coordinator"]["warnings"][0]
    assert (tmp_path / "coordinator.json").read_text() == '{"budget_id": '


def test_an_idle_gpu_keeps_the_keepers_limits_and_not_its_last_jobs():
    rig = Rig()
    for host in rig.hosts:
        host.rules = Rules(max_cap_w=500)
        host.restart_keeper()
    rig.do.up({"budget_w": 2400, "cap_others_on": "all"})
    rig.start(**FAST, min_cap_w=450).end()
    rig.beat(10)
    assert rig.caps_w() == [500] * 4
    rig.do.budget("cluster", 1200)
    rig.beat(10)
    assert rig.caps_w() == [300] * 4


def test_two_ray_nodes_on_one_host_count_its_gpus_once():
    rig = Rig()
    rig.hosts[1] = rig.hosts[0]
    rig.do.up({"budget_w": 1300, "cap_others_on": "all"})
    rig.beat(40)
    assert not any(node.is_needed for node in rig.nodes)
    job = rig.start(gpus=[0, 1], **FAST, budget_w=1000)
    rig.beat(6)
    assert (job.verdict.controlled, level(rig)["gpus"]) == (True, 2)


def test_a_gpu_that_could_not_be_adopted_is_tried_again():
    rig = Rig()
    rig.hosts[0].gpus["g0"].broken = True
    rig.do.up({"budget_w": 1200, "cap_others_on": "all"})
    rig.beat(12)
    rig.hosts[0].gpus["g0"].broken = False
    rig.beat(80)
    assert rig.caps_w() == [300] * 4


def test_a_job_is_told_when_the_budgets_leave_it_under_its_floor():
    rig = up(budget_w=2400)
    job = rig.start(**FAST, min_cap_w=600, require_control=True)
    assert job.verdict is None
    assert "GPUs are under the job's floor" in job.state["warnings"][0]


def test_a_name_that_matches_no_node_and_watts_meant_as_kilowatts_are_pointed_out():
    rig = up(nodes={"hots0": {"budget_w": 900}})
    assert (
        "no node or group has these names of the config: hots0"
        in rig.state()["coordinator"]["warnings"][0]
    )
    with pytest.raises(ConfigError, match=r"for kilowatts, write 5\.6 kW"):
        rig.do.up({"budget_w": 5.6})


def test_a_head_with_no_record_of_the_budgets_lifts_none_unasked():
    rig = up(budget_w=3200)
    rig.store = MemoryStore(Saved(epoch=9))
    rig.restart_coordinator()
    assert rig.do.up(None) == {"unsaved": True}
    job = rig.start(**FAST)
    rig.train(10)
    assert "run `raypower up CONFIG`" in job.verdict.problem
    assert rig.caps_w() == [400] * 8
    assert rig.do.restore(force=False)["force"] is False


def test_the_end_of_the_budgets_names_a_host_that_left_with_lowered_caps():
    rig = up(budget_w=4000, forget_after_s=5)
    rig.gone |= {2, 3}
    rig.beat(20)
    rig.gone.remove(2)
    rig.beat(20)
    rig.restart_coordinator()
    rig.beat()
    [host] = rig.do.restore(force=True)["departed"]
    assert host["host"] == "host3"
    assert "(g6, g7)" in host["errors"][0]


def test_up_takes_back_the_idle_gpus_that_a_driver_reload_reset():
    rig = up(budget_w=3200)
    for gpu in rig.hosts[0].gpus.values():
        gpu.watts = 700.0
    rig.now_s += 900
    rig.beat(12)
    assert rig.caps_w() == [700] * 2 + [300] * 6
    rig.do.up(None)
    rig.beat(12)
    assert rig.caps_w() == pytest.approx([400] * 8, abs=25)
    assert level(rig)["status"] == "in-force"


def test_a_job_that_only_observes_is_told_that_its_budget_is_not_kept():
    job = Rig().start(budget_w=2000)
    assert "observe mode keeps no budget" in job.state["warnings"][0]
