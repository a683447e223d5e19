"""One job with no administrator."""

import msgspec
import pytest

from raypower import ConfigError
from raypower.protocol.keeper import Report, Request
from raypower.protocol.messages import Heartbeat, Step, VersionError, pack, unpack
from tests.rig import Rig

FAST = {"mode": "gpu-realloc", "budget_w": 2200}


@pytest.fixture
def rig():
    return Rig()


def test_the_budget_is_in_force_before_the_first_step_and_after_every_write(rig):
    job = rig.start(**FAST)
    assert job.verdict.controlled
    assert job.state["budgets"][0]["status"] == "in-force"
    rig.train(40)
    assert max(rig.totals_w) <= 2200
    [loan] = job.state["budgets"][0]["loans"]
    assert (loan["from"], loan["to"], loan["watts"] > 50) == ("node-0", "node-1", True)


def test_a_cut_that_a_device_will_not_take_stays_pending_with_its_shortfall(rig):
    job = rig.start(**FAST)
    rig.hosts[0].gpus["g0"].broken = True
    rig.do.budget("job:j", 2000)
    rig.beat(4)
    [budget] = job.state["budgets"]
    assert (budget["status"], budget["shortfall_w"]) == ("pending", 50)
    assert job.state["warnings"] == ["g0 refuses writes"]


def test_each_node_keeps_to_its_own_budget(rig):
    rig.start(**FAST, node_budget_w=1120)
    rig.train(40)
    assert 1100 < sum(rig.caps_w()[2:]) <= 1120


def test_observe_names_the_straggler_and_writes_nothing(rig):
    job = rig.start()
    rig.train(15)
    assert (job.state["phase"], job.state["straggler"]) == ("observing", 3)
    assert [host.store.content.entries for host in rig.hosts] == [{}, {}]


def test_silence_changes_nothing(rig):
    rig.start(**FAST)
    rig.train(30)
    caps_w = rig.caps_w()
    rig.frozen.add(0)
    rig.train(50)
    assert rig.caps_w() == caps_w


@pytest.mark.parametrize("settings", [FAST, {"mode": "gpu-red"}])
def test_a_new_coordinator_or_agent_moves_no_cap(rig, settings):
    job = rig.start(**settings | {"warmup_steps": 20})
    rig.train(80)
    assert rig.caps_w()[0] < rig.caps_w()[3] - 50
    rig.totals_w.clear()
    rig.restart_coordinator()
    rig.train(8)
    rig.nodes[0] = rig.new_agent(0)
    rig.train(8)
    assert (rig.totals_w, job.state["phase"]) == ([], "balancing")


def test_the_end_restores_and_the_next_attempt_begins_from_what_was_learned(rig):
    job = rig.start(mode="gpu-red")
    rig.train(40)
    learned_w = rig.caps_w()
    job.end()
    assert rig.caps_w() == [650] * 4 != learned_w
    assert job.post(0, ended=True).done
    job.begin()
    assert rig.caps_w() == pytest.approx(learned_w, abs=1)
    assert job.state["restarts"] == 1


def test_a_workers_problem_gives_every_cap_back_and_says_why(rig):
    job = rig.start(mode="gpu-red")
    rig.train(20)
    job.post(3, problem="the probe failed")
    rig.beat(3)
    assert rig.caps_w() == [650] * 4
    assert job.state["warnings"] == ["the job only observes: rank 3: the probe failed"]


def test_a_budget_in_force_outlasts_the_probe(rig):
    job = rig.start(**FAST)
    rig.train(20)
    job.post(3, problem="the probe failed")
    rig.train(3)
    assert (rig.caps_w(), max(rig.totals_w)) == ([550] * 4, 2200)
    assert "within its budget: rank 3" in job.state["warnings"][0]


def test_a_budget_outlasts_a_long_silence_of_everyone(rig):
    job = rig.start(**FAST)
    rig.now_s += 100
    rig.arbiter.tick(rig.now_s)
    rig.train(20)
    assert (job.state["phase"], max(rig.totals_w) <= 2200) == ("balancing", True)


def test_a_late_word_from_an_old_attempt_does_not_end_the_new_one():
    rig = Rig(nodes=3)
    job = rig.start(**FAST)
    rig.frozen.add(0)
    job.end()
    job.gpus = [2, 3, 4, 5]
    job.begin()
    rig.restart_coordinator()
    rig.train(3)
    rig.frozen.clear()
    rig.train(10)
    assert (job.state["phase"], sum(rig.caps_w()[2:]) <= 2200) == ("balancing", True)


def test_a_change_of_mode_while_a_new_coordinator_catches_up_breaks_no_budget(rig):
    job = rig.start(**FAST)
    rig.restart_coordinator()
    job.announce()
    rig.nodes[0].beat(rig.now_s + 0.1)
    rig.do.mode("j", "gpu-red")
    rig.train(20)
    assert (job.state["mode"], max(rig.totals_w) <= 2200) == ("gpu-red", True)


def test_a_budget_under_the_devices_floors_is_refused_before_any_write(rig):
    job = rig.start(mode="gpu-realloc", budget_w=700)
    assert job.verdict.problem.startswith("budget_w=700 is below the 800 W")
    assert [host.writes for host in rig.hosts] == [[], []]


def test_a_keeper_that_cannot_start_leaves_the_job_observing(rig):
    rig.hosts[1].ask = lambda _: Report(error="no room on the disk")
    job = rig.start(mode="gpu-red")
    assert job.verdict is None
    rig.beat(12)
    assert "no room on the disk" in job.verdict.problem


def test_gpu_realloc_with_no_room_under_the_ceiling_gives_the_remedy(rig):
    assert "set budget_w below 2600" in rig.start(mode="gpu-realloc").state["warnings"][0]


def test_a_job_with_no_steps_is_told_what_to_call(rig):
    job = rig.start()
    rig.beat(250)
    assert "raypower.step()" in job.state["warnings"][0]


def test_steps_of_minutes_raise_no_warning(rig):
    job = rig.start(**FAST)
    for rank in range(4):
        job.post(rank, steps=[Step(1, rig.now_s - 150, 150.0, (0.001, 149.0))])
    rig.beat(280)
    assert job.state["warnings"] == []


@pytest.mark.parametrize(("outcome", "phase"), [("failed", "failed"), (None, "stopped")])
def test_a_job_ends_by_its_drivers_word_or_by_silence(rig, outcome, phase):
    job = rig.start(mode="gpu-red")
    job.word.outcome = outcome
    job.announce()
    rig.now_s += 60
    assert job.state["phase"] == phase


def test_another_writers_gpu_is_left_alone_and_the_others_make_room(rig):
    job = rig.start(**FAST)
    rig.hosts[0].gpus["g0"].watts = 700
    rig.train(20)
    assert rig.caps_w()[0] == 700
    assert sum(rig.caps_w()) <= 2200
    assert "another writer changed the cap of g0" in job.state["warnings"][0]
    job.end()
    assert rig.caps_w() == [700, 650, 650, 650]


def test_mode_pause_and_resume_act_on_a_running_job_and_outlive_the_coordinator(rig):
    job = rig.start()
    rig.train(5)
    rig.do.mode("j", "GPU_Red")
    rig.do.pause("id-j")
    rig.restart_coordinator()
    rig.train(30)
    assert (job.state["mode"], job.state["phase"], rig.caps_w()) == ("gpu-red", "paused", [650] * 4)
    rig.do.resume("j")
    rig.train(30)
    assert rig.caps_w()[0] < 600
    rig.do.mode("j", "observe")
    rig.beat(3)
    assert rig.caps_w() == [650] * 4


def test_a_change_that_cannot_be_saved_or_met_is_refused_and_changes_nothing(rig):
    job = rig.start(**FAST)
    with pytest.raises(ConfigError, match="budget_w=700 is below the 800 W"):
        rig.do.budget("job:j", 700)
    with pytest.raises(ConfigError, match=r"no running job is named 'k'; there are: j \(id-j\)"):
        rig.do.pause("k")
    rig.store.full = True
    with pytest.raises(ConfigError, match="nothing changed"):
        rig.do.budget("job:j", 2000)
    assert job.state["budgets"][0]["limit_w"] == 2200


def test_restore_on_one_node_keeps_the_running_job_off_every_cap(rig):
    job = rig.start(mode="gpu-red")
    rig.train(30)
    rig.hosts[0].ask(Request(restore=True))
    rig.train(30)
    assert rig.caps_w() == [650] * 4
    assert "`raypower restore`" in job.state["warnings"][0]


def test_a_later_releases_fields_are_passed_over_and_its_settings_are_named(rig):
    fields = {"node": "n", "host": "h", "number": 1, "novelty": True}
    assert unpack(b"\x01" + msgspec.msgpack.encode(fields), Heartbeat).node == "n"
    with pytest.raises(VersionError, match="raypower up --replace"):
        unpack(b"\x02" + pack(Heartbeat(node="n", host="h", number=1))[1:], Heartbeat)
    job = rig.start(gpus=[])
    job.gpus, job.spec = [0, 1], msgspec.structs.replace(job.spec, id="k", settings={"novelty": 1})
    job.begin()
    assert "unknown setting 'novelty'" in job.verdict.problem
