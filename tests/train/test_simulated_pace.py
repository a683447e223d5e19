import pytest

from raypower.devices.simulated import occupy
from raypower.probe import pacing
from raypower.train import simulated_pace
from raypower.train.simulated_pace import SimulatedPace


class Time:
    """Stands in for the `time` module. Each sleep overshoots by a millisecond."""

    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def thread_time(self):
        return 0.0

    def sleep(self, span_s):
        self.now_s += span_s + 0.001


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(simulated_pace, "time", time := Time())
    return time


@pytest.fixture
def gpu(tmp_path):
    with occupy(tmp_path, "node", 0) as gpu:
        yield gpu


def step_s(pace, time):
    began_s = time.now_s
    pace.begin_step()
    for _ in range(10):
        time.now_s += 0.02
        pace.finish(0.02)
    return time.now_s - began_s


def test_a_step_takes_as_long_as_the_gpu_would_at_its_cap(gpu, time):
    pace = SimulatedPace(gpu, gpu.twin())
    for cap_w in (700, 400):
        gpu.set_cap_w(cap_w)
        expected_s = gpu.twin().compute(1.5 * 0.2 + 0.1)
        assert step_s(pace, time) == pytest.approx(expected_s, rel=0.01)
    assert expected_s > 0.45


def test_a_loop_that_paces_itself_is_left_alone(gpu, time):
    gpu.compute(0.2)
    assert step_s(SimulatedPace(gpu, gpu.twin()), time) == pytest.approx(0.2)


def test_a_wait_that_cannot_be_seen_is_not_paced_as_compute(gpu, time, monkeypatch):
    monkeypatch.setattr(pacing, "time", time)
    pacer = pacing.Pacer(SimulatedPace(gpu, gpu.twin()))
    pacer.begin_step()
    pacer.start_unmarked()
    time.now_s += 10
    pacer.catch_up()
    assert time.now_s == pytest.approx(10.1, abs=0.02)


def test_every_stretch_of_a_sampled_step_is_slowed_alike(gpu, time):
    pace = SimulatedPace(gpu, gpu.twin())
    pace.begin_step(is_sampled=True)
    spans_s = []
    for _ in range(3):
        began_s = time.now_s
        time.now_s += 0.1
        pace.finish(0.1)
        spans_s.append(time.now_s - began_s)
    assert spans_s == pytest.approx([gpu.twin().compute(0.15)] * 3, rel=0.02)


def test_time_beyond_what_a_chunk_is_known_to_take_is_not_paced(gpu, time, monkeypatch):
    monkeypatch.setattr(pacing, "time", time)
    pacer = pacing.Pacer(SimulatedPace(gpu, gpu.twin()))
    pacer.begin_step(is_sampled=True)
    pacer.start(most_s=0.1)
    time.now_s += 10
    pacer.catch_up()
    assert pacer.stop() == pytest.approx(0.1)
    assert time.now_s == pytest.approx(10.05, abs=0.02)
