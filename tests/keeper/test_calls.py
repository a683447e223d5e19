"""Slow and hung devices, with the keeper's real threads."""

import threading
import time
from functools import partial

import psutil
import pytest

from raypower.keeper import server
from raypower.keeper.calls import PATIENCE_S, ParallelCalls
from raypower.keeper.core import Keeper
from raypower.keeper.process import Peer
from raypower.keeper.sensors import Sensors
from raypower.protocol.grants import Grant, GrantId, Seat
from raypower.protocol.keeper import Claim, Request
from raypower.protocol.process import Process
from raypower.protocol.telemetry import Telemetry
from tests import stand_ins
from tests.builders import eventually
from tests.fakes import FakeHost
from tests.service import Service

NAMES = [f"g{number}" for number in range(8)]


def capped(patience_s):
    host = FakeHost(NAMES)
    calls = partial(ParallelCalls, patience_s)
    host.keeper = Keeper(host.store, host, None, lambda p: p.pid not in host.exited, calls)
    host.ask(Request(claim=[Claim(seat=Seat("job", n), worker=Process(1, 0)) for n in NAMES]))
    grant(host, 1, 500)
    return host


def grant(host, number, cap_w):
    caps_w = tuple((Seat("job", name), cap_w) for name in NAMES)
    return host.ask(Request(grant=Grant(GrantId(1, number), caps_w)))


def test_a_hosts_gpus_are_restored_all_at_once():
    host = capped(patience_s=30)
    # No write can return until all eight have begun.
    host.before_write = threading.Barrier(len(NAMES), timeout=20).wait
    host.exited.add(1)
    host.keeper.watch()
    assert host.caps_w() == [650] * 8


def test_a_write_that_hangs_holds_up_no_other_gpu_and_counts_until_it_is_undone():
    host = capped(patience_s=1)
    released = threading.Event()
    write = host.gpus["g0"].set_cap_w
    host.gpus["g0"].set_cap_w = lambda cap_w: released.wait() and write(cap_w)
    grant(host, 2, 600)
    stuck = grant(host, 3, 400).devices["g0"]
    assert (stuck.hold.high_w, stuck.error) == (600, "a driver call for g0 has not returned")
    assert host.caps_w() == [500] + [400] * 7
    outcomes = host.ask(Request(restore=True)).restored
    assert [done for _, done, _ in outcomes] == [False] + [True] * 7
    released.set()
    assert eventually(lambda: host.keeper.watch() or not host.keeper.holds_devices)
    assert host.caps_w() == [650] * 8


def test_a_sensor_that_hangs_reads_as_unknown_and_the_others_go_on():
    host = FakeHost()
    now_s = [0]
    released = threading.Event()
    sensors = Sensors(host, lambda: now_s[0], ParallelCalls(patience_s=1))
    host.gpus["a"].telemetry = lambda: released.wait() and Telemetry()
    for now_s[0] in (0, 10, 20):
        hung, other = sensors.of("a"), sensors.of("b")
        sensors.sweep()
    assert (hung.cap_w, other.cap_w, other.telemetry.power_w) == (None, 650, 640)
    released.set()


def test_a_counter_that_disagrees_with_the_power_sensor_is_not_believed():
    readings = {}
    for rate in (1.05, 0.6, 0.07):
        host = FakeHost()
        now_s = [0]
        sensors = Sensors(host, lambda now_s=now_s: now_s[0])
        for now_s[0] in range(2, 20, 2):
            reading = Telemetry(power_w=280.0, energy_j=rate * 280 * now_s[0])
            host.gpus["a"].telemetry = lambda reading=reading: reading
            sensed = sensors.of("a")
            sensors.sweep()
        readings[rate] = (sensed.telemetry.power_w, sensed.telemetry.energy_j is not None)
    assert readings == {1.05: (294, True), 0.6: (280, False), 0.07: (280, False)}


@pytest.mark.parametrize(("rate", "source"), [(0.97, None), (0.85, "counter"), (0.6, "sensor")])
def test_a_counter_is_checked_before_it_is_passed_on_and_a_wrong_one_is_named(rate, source):
    host = FakeHost()
    now_s = [0]
    sensors = Sensors(host, lambda: now_s[0])
    host.gpus["a"].telemetry = lambda: Telemetry(power_w=280.0, energy_j=rate * 280 * now_s[0])
    counts_j = []
    for now_s[0] in range(2, 80, 2):
        sensed = sensors.of("a")
        sensors.sweep()
        counts_j.append(sensed.telemetry.energy_j)
    assert counts_j[0] is None
    assert [text.split()[-1] for text in sensors.warnings(["a"])] == ([source] if source else [])


def test_the_claims_of_a_pods_workers_look_through_the_processes_once(monkeypatch):
    scans = []
    monkeypatch.setattr(psutil, "pids", lambda: scans.append(1) or [])
    claims = [Claim(seat=Seat("job", n), worker=Process(pid, 0)) for pid, n in enumerate(NAMES)]
    report = FakeHost(NAMES).keeper.handle(Request(claim=claims), Peer(1000, (), "a pod"))
    assert (len(scans), len(report.refused)) == (1, 8)


@pytest.mark.slow
def test_a_driver_that_starts_slowly_lists_its_gpus_on_a_later_try(nvidia):
    gpus, service = nvidia
    gpus.set(0, init_us=int((PATIENCE_S + 1) * 1e6))
    with service.run() as keeper:
        # The service lists its GPUs as it starts, and then lets go of the driver.
        time.sleep(server._REST_AFTER_S + 2)
        assert keeper.ask(inventory=True).listed == []
        time.sleep(3)
        assert keeper.ask(inventory=True).listed


@pytest.mark.slow
def test_with_no_keeper_running_restore_waits_for_slow_amd_gpus(short_path):
    names = [f"AMD-0000:0{number}:00" for number in range(1, 5)]
    library = stand_ins.build_amdsmi(short_path / "lib")
    gpus = stand_ins.Gpus(short_path / "gpus", library, [700_000_000] * len(names))
    with Service(short_path, gpus.env).run() as keeper:
        keeper.claim(*names)
        keeper.grant(dict.fromkeys(names, 500))
        keeper.process.kill()
        keeper.process.wait()
        for number in range(len(names)):
            gpus.set(number, delay_us=500_000)
        assert keeper.cli("restore", "--state-dir", keeper.folder).returncode == 0
    assert gpus.caps() == [700_000_000] * len(names)
