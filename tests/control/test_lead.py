import numpy as np
import pytest

from raypower.control.lead import RecentSteps, leads_s


def test_a_lead_is_the_latest_arrival_minus_ones_own_summed_over_marks():
    assert leads_s(np.array([[0.1, 0.4], [0.2, 0.7]]), "sum") == pytest.approx([0.4, 0])


def test_a_mark_that_one_gpu_lacks_counts_for_none():
    assert leads_s(np.array([[np.nan, 0.4], [0.2, 0.7]]), "sum") == pytest.approx([0.3, 0])


def straggler(means_s, seed):
    recent, random = RecentSteps(), np.random.default_rng(seed)
    for _ in range(30):
        recent.add(1.0, leads_s(random.normal(means_s, 0.005)[:, None], "sum"))
    return recent.straggler()


def test_a_slow_gpu_is_named():
    assert {straggler([1, 1, 1.02, 1], seed) for seed in range(50)} == {2}


def test_noise_names_no_straggler():
    assert {straggler([1] * 8, seed) for seed in range(50)} == {None}
