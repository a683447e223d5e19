import pytest

from raypower.protocol.keeper import Request
from tests.rig import Rig

CPUS_W = 600


def lending(tmp_path, **settings):
    rig = Rig(sysfs=tmp_path)
    job = rig.start(mode="cpu-slosh", **settings)
    rig.train(40)
    assert rig.cpus_w()[1] == 260
    return rig, job


@pytest.mark.parametrize("need", ["busy", "loader", "mode"])
def test_the_watts_go_back_when_they_are_needed_and_the_gpus_give_first(tmp_path, need):
    rig, job = lending(tmp_path, budget_w=2200)
    assert 2270 < sum(rig.caps_w()) <= 2280
    if need == "mode":
        rig.do.mode("j", "gpu-realloc")
    rig.cpu_use = 0.5 if need == "busy" else 0.1
    job.loader_s = 0.1 * (need == "loader")
    rig.train(8)
    assert rig.cpus_w() == [300, 260 if need == "loader" else 300]
    assert max(rig.totals_w) <= 2200 + CPUS_W
    assert need == "mode" or "cpu-slosh frees nothing" in job.state["warnings"][-1]


def test_the_cpus_wait_for_a_cut_that_a_gpu_will_not_take(tmp_path):
    rig, _ = lending(tmp_path, budget_w=2200)
    for host in rig.hosts:
        for gpu in host.gpus.values():
            gpu.broken = True
    rig.cpu_use = 0.5
    rig.train(8)
    assert max(rig.cpus_w()) < 270
    assert max(rig.totals_w) <= 2200 + CPUS_W


@pytest.mark.parametrize("end", ["the job", "restore"])
def test_at_the_end_a_nodes_cpus_rise_only_after_its_gpus_are_down(tmp_path, end):
    rig, job = lending(tmp_path, gpus=[2, 3], max_cap_w=700)
    assert sum(rig.caps_w()[2:]) > 1330
    rig.hosts[1].gpus["g3"].broken = True
    if end == "the job":
        job.end()
    else:
        rig.hosts[1].ask(Request(restore=True))
    assert rig.cpus_w()[1] == 260
    rig.hosts[1].gpus["g3"].broken = False
    rig.hosts[1].keeper.watch()
    assert (rig.cpus_w(), rig.caps_w()) == ([300, 300], [650] * 4)
    assert rig.hosts[1].writes[-2:] == [("g3", 650), ("cpu", 300)]


def test_a_jobs_end_restores_the_cpus_after_the_gpus(tmp_path):
    rig, job = lending(tmp_path, budget_w=2200)
    rig.totals_w.clear()
    job.end()
    assert (rig.cpus_w(), rig.caps_w()) == ([300, 300], [650] * 4)
    assert [host.writes[-1] for host in rig.hosts] == [("cpu", 300)] * 2
    assert max(rig.totals_w) == 4 * 650 + CPUS_W


def test_with_no_cpu_control_it_goes_on_as_gpu_realloc_and_says_why():
    rig = Rig()
    job = rig.start(mode="cpu-slosh", budget_w=2200)
    rig.train(30)
    assert rig.caps_w()[3] > rig.caps_w()[0] + 50
    assert "no driver offers a CPU limit" in job.state["warnings"][0]
