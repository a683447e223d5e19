"""Through the real amdsmi binding, in a real keeper."""

import json

import pytest

from tests import stand_ins
from tests.builders import eventually
from tests.service import Service

A, B = "AMD-0000:01:00", "AMD-0000:02:00"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_ins.build_amdsmi(tmp_path_factory.mktemp("rocm"))


@pytest.fixture
def amd(library, short_path):
    gpus = stand_ins.Gpus(short_path / "gpus", library, [700_000_000] * 2)
    return gpus, Service(short_path, gpus.env)


@pytest.mark.parametrize("unit", [1, 1_000_000])
def test_caps_in_either_unit_are_written_by_pci_address_and_restored(amd, unit):
    gpus, service = amd
    gpus.set(0, unit=unit, bus=2)
    gpus.set(1, unit=unit, bus=1)
    with service.run() as keeper:
        assert keeper.claim(A, B).devices[A].range_w == (400, 750)
        report = keeper.grant({A: 100, B: 612.5})
        assert (gpus.caps(), report.devices[B].error) == ([612_000_000, 400_000_000], None)
        keeper.worker.kill()
        assert eventually(lambda: gpus.caps() == [700_000_000] * 2)


def test_strings_in_place_of_numbers_are_missing_readings(amd):
    gpus, service = amd
    gpus.set(0, current=690, clock=0xFFFFFFFF)
    gpus.set(1, average=480)
    with service.run() as keeper:
        new, old = keeper.sensed(A).telemetry, keeper.sensed(B).telemetry
        assert (new.power_w, new.clock_mhz, old.power_w, old.clock_mhz) == (690, None, 480, 1500)
        gpus.set(0, ppt=5)
        assert eventually(lambda: keeper.sensed(A).telemetry.throttle) == ("power",)


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ({"cpx": 1}, "partitioned (CPX)"),
        ({"pci_id": 0x740C}, "two dies"),
        ({"set_error": 2}, "root"),
    ],
)
def test_what_cannot_be_capped_is_refused_with_the_reason(amd, quirk, reason):
    gpus, service = amd
    gpus.set(0, **quirk)
    with service.run() as keeper:
        assert reason in keeper.claim(A).refused[0][1]


def test_doctor_answers_when_amdsmi_keeps_ray_from_importing(short_path):
    service = Service(short_path, {"PYTHONPATH": str(stand_ins.AMD_BINDING)})
    done = service.cli("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["nodes"][0]["checks"]}
    assert (done.returncode, checks["amd"]["status"]) == (1, "fail")
    assert "pip uninstall amdsmi" in checks["amd"]["remedy"]
