import numpy as np
import pytest

from raypower.measure.lead import leads_s


def test_a_lead_is_the_latest_arrival_minus_ones_own_summed_over_marks():
    assert leads_s(np.array([[0.1, 0.4], [0.2, 0.7]]), "sum") == pytest.approx([0.4, 0])


def test_a_mark_that_one_gpu_lacks_counts_for_none():
    assert leads_s(np.array([[np.nan, 0.4], [0.2, 0.7]]), "sum") == pytest.approx([0.3, 0])
