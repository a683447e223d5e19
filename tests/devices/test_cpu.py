"""Against temporary sysfs trees, through a keeper."""

import pytest

from raypower.devices.cpu import Cpus
from raypower.keeper.rules import Rules
from raypower.protocol.grants import Grant, GrantId, Seat
from raypower.protocol.ids import loan_id
from raypower.protocol.keeper import Claim, Request
from raypower.protocol.process import Process
from tests.fakes import FakeHost, rapl, write_tree

LOAN = Seat("job", loan_id(""))
CPUFREQ = "devices/system/cpu/cpufreq/policy0"


def borrow(host, number, watts, gpu_w=650):
    claim = Claim(seat=Seat("job", "a"), worker=Process(1, 0), max_cap_w=700)
    grant = Grant(GrantId(1, number), ((LOAN, -watts), (claim.seat, gpu_w)))
    return host.ask(Request(claim=[claim], borrower="job", grant=grant))


def lent_w(host, watts):
    borrow(host, 1, 0)
    return -borrow(host, 2, watts).devices[LOAN.device].hold.high_w


def test_rapl_lends_from_the_packages_long_term_limit_and_gets_it_back(tmp_path):
    limit = rapl(tmp_path)
    platform = {"name": "psys", "constraint_0_name": "long_term", "constraint_0_power_limit_uw": 9}
    write_tree(tmp_path / "class/powercap/intel-rapl:1", platform)
    host = FakeHost(sysfs=tmp_path)
    assert (lent_w(host, 40), int(limit.read_text())) == (40, 260_000_000)
    host.exited.add(1)
    host.keeper.watch()
    assert int(limit.read_text()) == 300_000_000


def test_a_limit_far_above_the_rating_frees_only_what_is_under_it(tmp_path):
    limit = rapl(tmp_path, watts=4000)
    assert (lent_w(FakeHost(sysfs=tmp_path), 400), int(limit.read_text())) == (150, 150_000_000)


def test_the_cpus_wait_for_a_gpu_that_is_still_above_its_cap_as_found(tmp_path):
    limit, host = rapl(tmp_path), FakeHost(sysfs=tmp_path)
    lent_w(host, 40)
    borrow(host, 3, 40, gpu_w=690)
    host.gpus["a"].broken = True
    host.exited.add(1)
    host.keeper.watch()
    assert int(limit.read_text()) == 260_000_000
    host.gpus["a"].broken = False
    host.keeper.watch()
    assert (int(limit.read_text()), host.keeper.holds_devices) == (300_000_000, False)


def test_hsmp_lends_from_each_socket(tmp_path):
    socket = {"name": "amd_hsmp_hwmon", "power1_cap": 280_000_000, "power1_cap_max": 300_000_000}
    caps = [write_tree(tmp_path / f"class/hwmon/hwmon{n}", socket) / "power1_cap" for n in (3, 4)]
    assert lent_w(FakeHost(sysfs=tmp_path), 60) == 60
    assert [int(cap.read_text()) for cap in caps] == [250_000_000] * 2


def test_cpufreq_lends_only_what_the_meter_shows(tmp_path):
    write_tree(tmp_path / CPUFREQ, {"scaling_max_freq": 3_000_000, "scaling_min_freq": 800_000})
    zone = {"name": "package-0", "max_energy_range_uj": 10**12}
    host, now_s, energy_j = FakeHost(sysfs=tmp_path), 0, 0
    host.cpus = Cpus(tmp_path, lambda: now_s)
    host.restart_keeper()

    def draw(watts):
        nonlocal now_s, energy_j
        now_s, energy_j = now_s + 1, energy_j + watts
        write_tree(tmp_path / "class/powercap/intel-rapl:0", zone | {"energy_uj": energy_j * 10**6})
        host.keeper.sensors.sweep()

    draw(100)
    borrow(host, 1, 0)
    draw(100)
    draw(100)
    assert borrow(host, 2, 40).devices[LOAN.device].hold.high_w == 0
    assert int((tmp_path / CPUFREQ / "scaling_max_freq").read_text()) == 1_500_000
    draw(88)
    assert borrow(host, 2, 40).devices[LOAN.device].hold.high_w == -12


@pytest.mark.parametrize(
    ("enabled", "rules", "reason"),
    [(0, None, "locked in the BIOS"), (1, Rules(cpus=False), "--cpus")],
)
def test_why_the_cpus_cannot_lend_is_said(tmp_path, enabled, rules, reason):
    rapl(tmp_path).with_name("enabled").write_text(f"{enabled}\n")
    assert reason in borrow(FakeHost(rules=rules, sysfs=tmp_path), 1, 0).refused[0][1]
