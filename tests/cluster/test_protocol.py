import pytest

from raypower.cluster.arbiter import Arbiter
from raypower.keeper.client import KeeperError
from tests.rig import Rig


def test_the_budget_is_in_force_before_the_first_step_and_after_every_write(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200)
    assert rig.start().controlled
    assert rig.job()["budgets"][0]["status"] == "in-force"
    rig.totals_w.clear()
    rig.train(40)
    assert max(rig.totals_w) <= 2200
    assert sum(rig.caps_w()[2:]) > 1150


def test_a_budget_that_a_device_will_not_meet_stays_pending_with_its_shortfall(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200)
    rig.hosts[0].gpus["g0"].broken = True
    assert rig.start() is None
    [budget] = rig.job()["budgets"]
    assert (budget["status"], budget["shortfall_w"]) == ("pending", 100)
    assert rig.job()["warnings"] == ["g0 refuses writes"]


def test_each_node_keeps_to_its_own_budget(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200, node_budget_w=1120)
    rig.start()
    rig.train(40)
    assert 1100 < sum(rig.caps_w()[2:]) <= 1120


def test_observe_names_the_straggler_and_writes_nothing(tmp_path):
    rig = Rig(tmp_path)
    rig.start()
    rig.train(15)
    job = rig.job()
    assert (job["phase"], job["straggler"], job["gpus"][3]["lead_s"]) == ("observing", 3, 0)
    assert rig.totals_w == []


def test_silence_changes_nothing(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200)
    rig.start()
    rig.train(3)
    rig.beat(3)
    caps_w = rig.caps_w()
    rig.train(50, nodes=[1])
    assert rig.caps_w() == caps_w


def test_a_new_coordinator_takes_over_within_the_budget(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200)
    rig.start()
    rig.totals_w.clear()
    rig.train(5)
    rig.arbiter = Arbiter(epoch=2)
    rig.train(40)
    assert max(rig.totals_w) <= 2200
    assert rig.job()["phase"] == "balancing"
    assert sum(rig.caps_w()[2:]) > 1150


def test_the_end_restores_and_the_next_attempt_is_controlled_again(tmp_path):
    rig = Rig(tmp_path, mode="gpu-red")
    rig.start()
    rig.train(5)
    assert rig.caps_w()[0] < 650
    rig.end()
    assert rig.caps_w() == [650] * 4
    assert rig.post(0, ended=True).done
    rig.attempt = "j/2"
    assert rig.start().controlled
    assert rig.job()["restarts"] == 1


def test_a_workers_problem_gives_every_cap_back_and_says_why(tmp_path):
    rig = Rig(tmp_path, mode="gpu-red")
    rig.start()
    rig.train(5)
    rig.post(3, problem="the probe failed")
    rig.beat(3)
    assert rig.caps_w() == [650] * 4
    assert rig.job()["warnings"] == ["no caps are controlled: rank 3: the probe failed"]


def test_a_budget_under_the_devices_floors_is_refused_before_any_write(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=700)
    assert rig.start().problem.startswith("budget_w=700 is below the 800 W")
    assert rig.totals_w == []


def test_a_keeper_that_cannot_start_leaves_the_job_observing(tmp_path):
    def refuse(_request):
        raise KeeperError("no room on the disk")

    rig = Rig(tmp_path, mode="gpu-red")
    rig.hosts[1].keeper.handle = refuse
    assert "no room on the disk" in rig.start().problem
    assert rig.totals_w == []


def test_gpu_realloc_with_no_room_under_the_ceiling_gives_the_remedy(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc")
    rig.start()
    assert "set budget_w below 2600" in rig.job()["warnings"][0]


@pytest.mark.parametrize(("outcome", "phase"), [("failed", "failed"), (None, "stopped")])
def test_a_job_ends_by_its_drivers_word_or_by_silence(tmp_path, outcome, phase):
    rig = Rig(tmp_path, mode="gpu-red")
    rig.start()
    rig.arbiter.announce(rig.spec, outcome, rig.now_s)
    rig.now_s += 60
    assert rig.job()["phase"] == phase
