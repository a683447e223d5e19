import pytest

from tests.rig import Rig

# The job's budget and two CPUs at 300 W.
TOGETHER_W = 2200 + 600


@pytest.fixture
def lent(tmp_path):
    rig = Rig(sysfs=tmp_path)
    job = rig.start(mode="cpu-slosh", budget_w=2200)
    rig.train(40)
    assert rig.cpus_w() == [260, 260]
    assert 2270 < sum(rig.caps_w()) <= 2280
    yield rig, job
    assert max(rig.totals_w) <= TOGETHER_W


@pytest.mark.parametrize("need", ["busy", "loader", "mode"])
def test_the_watts_go_back_when_they_are_needed_and_the_gpus_give_first(lent, need):
    rig, job = lent
    if need == "mode":
        rig.do.mode("j", "gpu-realloc")
    rig.cpu_use, job.loader_s = 0.5 if need == "busy" else 0.1, 0.1 * (need == "loader")
    for _ in range(8):
        job.take_step()
        for _ in range(2):
            rig.beat()
            assert rig.total_w() <= TOGETHER_W
    assert rig.cpus_w() == [300, 260 if need == "loader" else 300]
    assert need == "mode" or "cpu-slosh frees nothing" in job.state["warnings"][-1]


def test_a_jobs_end_restores_the_cpus(lent):
    rig, job = lent
    totals_w = list(rig.totals_w)
    job.end()
    assert (rig.cpus_w(), rig.caps_w()) == ([300, 300], [650] * 4)
    rig.totals_w = totals_w


def test_with_no_cpu_control_it_goes_on_as_gpu_realloc_and_says_why():
    rig = Rig()
    job = rig.start(mode="cpu-slosh", budget_w=2200)
    rig.train(30)
    assert rig.caps_w()[3] > rig.caps_w()[0] + 50
    assert "no driver offers a CPU limit" in job.state["warnings"][0]
