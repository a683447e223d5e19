"""Every read that raypower makes of NVML, through its own code."""

import os
import time
from collections import defaultdict

import numpy as np
import pynvml
import pytest
import torch

from raypower.devices.interface import Device, DeviceError
from raypower.devices.nvidia import Nvml, NvmlError
from raypower.probe.identity import gpu_id

# All that a device offers but its one write, so that a new read is covered too.
READS = [name for name in vars(Device) if not name.startswith(("_", "set_"))]
# An older driver lacks these, and raypower then calls the ones that they replaced.
NEWER = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetCurrentClocksEventReasons")
# The one error that is an answer: the GPU has no MIG mode.
NO_MIG = ("nvmlDeviceGetMigMode", pynvml.NVML_ERROR_NOT_SUPPORTED)


class RecordingNvml(Nvml):
    def __init__(self):
        super().__init__()
        self.times_s = defaultdict(list)
        self.errors = {}

    def call(self, function, *arguments):
        began_s = time.perf_counter()
        try:
            return super().call(function, *arguments)
        except NvmlError as error:
            self.errors[function] = error
            raise
        finally:
            self.times_s[function].append(time.perf_counter() - began_s)


@pytest.fixture
def library():
    nvml = RecordingNvml()
    yield nvml
    nvml.close()


@pytest.fixture
def gpu(library, machine):
    return library.open(gpu_id(machine.device))


def test_torchs_uuid_finds_the_same_gpu_in_nvml(library, machine, figure):
    device_id = gpu_id(machine.device)
    assert device_id in library.ids()
    handle = library.handle(device_id)
    assert library.call("nvmlDeviceGetUUID", handle) == device_id
    name = library.call("nvmlDeviceGetName", handle)
    assert name == torch.cuda.get_device_properties(machine.device).name
    figure(
        "The GPU", {"Name": name, "UUID in torch and NVML": device_id, "With": library.versions()}
    )


def test_a_uuid_that_no_gpu_has_is_refused(library):
    with pytest.raises(DeviceError, match="no such GPU on this host"):
        library.open("GPU-00000000-0000-0000-0000-000000000000")


def test_the_driver_answers_every_read(library, gpu, figure):
    for _ in range(10):
        library.versions()
        library.ids()
        for read in READS:
            getattr(gpu, read)()
    for function, times_s in library.times_s.items():
        figure(
            "NVML's calls",
            {
                "Function": f"`{function}`",
                "Answer": library.errors.get(function, "yes"),
                "Median": f"{np.median(times_s) * 1e3:.2f} ms",
                "Longest": f"{max(times_s) * 1e3:.2f} ms",
            },
        )
    expected = {NO_MIG, *((name, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) for name in NEWER)}
    assert {(name, error.code) for name, error in library.errors.items()} - expected == set()


def test_the_cap_is_in_watts_and_within_its_range(gpu, machine, figure):
    # A process becomes one of the GPU's users at its first operation there.
    torch.ones(1, device=machine.device)
    lowest_w, highest_w = gpu.range_w()
    cap_w = gpu.cap_w()
    assert 10 <= lowest_w <= cap_w <= highest_w <= 3000
    figure(
        "Its limits",
        {
            "Range": f"{lowest_w:g}–{highest_w:g} W",
            "Cap": f"{cap_w:g} W",
            "Held lower from outside": gpu.enforced_w() or "no",
            "Shared": gpu.shared() or "no",
            # A container may hide it.
            "Lists this process as a user": "yes" if os.getpid() in gpu.users() else "no",
        },
    )


def test_the_calls_for_an_older_driver_read_the_same_sensors(gpu, monkeypatch):
    for name in NEWER:
        monkeypatch.delattr(pynvml, name, raising=False)
    telemetry = gpu.telemetry()
    assert 5 < telemetry.temp_c < 110
    assert telemetry.throttle is not None


def test_under_load_every_sensor_reads_and_the_energy_rises(gpu, machine, figure):
    matrix = torch.randn(machine.width, machine.width, device=machine.device)
    readings = []
    energy = []
    began_s = time.monotonic()
    while len(readings) < 5 or time.monotonic() - began_s < machine.load_s:
        for _ in range(500):
            torch.mm(matrix, matrix)
        reading = gpu.telemetry()
        readings.append(reading)
        # The counter advances about every 100 ms, and gives nothing in between.
        if reading.energy_j is not None:
            energy.append((time.monotonic(), reading.energy_j))
        machine.cuda.synchronize()

    _, highest_w = gpu.range_w()
    for reading in readings:
        assert 5 < reading.power_w < 1.5 * highest_w
        assert 100 < reading.clock_mhz < 1.5 * reading.nominal_mhz
        assert 5 < reading.temp_c < 110
        assert reading.throttle is not None
    times_s, energies_j = np.transpose(energy)
    assert len(energies_j) > 1
    assert (np.diff(energies_j) > 0).all()
    last = readings[-1]
    figure(
        f"Its sensors, over {machine.load_s:g} s of matrix products",
        {
            "Mean power": f"{np.mean([reading.power_w for reading in readings]):.0f} W",
            "By the energy counter": f"{np.ptp(energies_j) / np.ptp(times_s):.0f} W",
            "Clock": f"{last.clock_mhz:g} of {last.nominal_mhz:g} MHz",
            "Temperature": f"{last.temp_c:g} °C",
            "Throttled by": ", ".join(last.throttle) or "nothing",
        },
    )
