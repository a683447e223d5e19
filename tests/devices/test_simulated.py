import pytest

from raypower.devices.interface import DeviceError
from raypower.devices.simulated import SimulatedGpu, occupy


def test_a_cap_outlives_the_object_that_set_it_and_a_new_occupant(tmp_path):
    with occupy(tmp_path, "node", 0) as gpu:
        gpu.set_cap_w(450)
    with occupy(tmp_path, "node", 0) as again:
        assert (again.id, again.cap_w()) == (gpu.id, 450)


def test_two_workers_get_two_gpus(tmp_path):
    with occupy(tmp_path, "node", 0) as first, occupy(tmp_path, "node", 0) as second:
        assert first.id != second.id


def test_a_lower_cap_slows_the_work(tmp_path):
    with occupy(tmp_path, "node", 0) as gpu:
        full_s = gpu.compute(1.0)
        gpu.set_cap_w(400)
        assert gpu.compute(1.0) > 1.1 * full_s


def test_a_cap_out_of_range_is_refused(tmp_path):
    with occupy(tmp_path, "node", 0) as gpu:
        with pytest.raises(DeviceError, match="takes 200 to 700 W, not 701"):
            gpu.set_cap_w(701)
        assert gpu.cap_w() == 700


def test_a_missing_gpu_is_a_device_error(tmp_path):
    with pytest.raises(DeviceError, match="sim-x-0"):
        SimulatedGpu(tmp_path, "sim-x-0").cap_w()
