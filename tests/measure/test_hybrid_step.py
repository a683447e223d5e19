import dataclasses
import math

import numpy as np
import pytest

from raypower.measure.hybrid_step import join
from raypower.protocol.work import Work


def work(stage=0, leaders=(), group_s=1.0, own_s=0.1, microbatches=8):
    return Work(
        stage=stage, leaders=leaders, microbatches=microbatches, group_s=group_s, own_s=own_s
    )


def two_stages_of_two_pairs():
    return [work(stage=rank // 4, leaders=(rank - rank % 2,)) for rank in range(8)]


def test_groups_are_named_by_stage_in_rank_order():
    joined = join(two_stages_of_two_pairs())
    assert joined.layout.stages == (0, 0, 0, 0, 1, 1, 1, 1)
    assert joined.layout.groups == ("0.0", "0.0", "0.1", "0.1", "1.0", "1.0", "1.1", "1.1")
    assert joined.microbatches == 8
    assert joined.has_own_times


def test_a_chain_of_leaders_makes_one_group_and_one_stage_is_no_pipeline():
    tensor_and_context = [(0, 0), (0, 1), (2, 0), (2, 1)]
    works = [work(leaders=leaders) for leaders in tensor_and_context] + [work()]
    layout = join(works).layout
    assert layout.groups == ("0.0",) * 4 + ("0.1",)
    assert layout.stages == (None,) * 5


def test_busy_time_is_a_share_of_the_slowest_members_time():
    joined = join(
        [work(leaders=(0,), group_s=2.3, own_s=0.09), work(leaders=(0,), group_s=2.0, own_s=0.1)]
    )
    assert joined.busy_s == pytest.approx([1.8, 2.0])


def test_a_group_with_hidden_collectives_gets_its_least_time_exactly():
    joined = join(
        [work(leaders=(0,), group_s=2.3, own_s=None), work(leaders=(0,), group_s=2.1, own_s=0.1)]
    )
    assert joined.busy_s.tolist() == [2.1, 2.1]
    assert not joined.has_own_times


def test_a_gpu_that_is_alone_needs_no_own_time():
    joined = join([work(group_s=1.0, own_s=None), work(stage=1, group_s=1.2, own_s=0.0)])
    assert joined.busy_s.tolist() == [1.0, 1.2]
    assert joined.has_own_times


def test_an_unchanged_layout_is_not_built_again():
    assert join(two_stages_of_two_pairs()).layout is join(two_stages_of_two_pairs()).layout


@pytest.mark.parametrize(
    "damage",
    [
        {"stage": -1},
        {"stage": 2**63},
        {"stage": 1},
        {"leaders": (8,)},
        {"leaders": (-1,)},
        {"leaders": (4,)},
        {"microbatches": 4},
        *({"group_s": bad_s} for bad_s in (0.0, -1.0, math.nan, math.inf, 1e300)),
        *({"own_s": bad_s} for bad_s in (0.0, -1.0, math.nan, math.inf, 1e-320)),
    ],
    ids=str,
)
def test_one_impossible_or_contradictory_value_gives_nothing(damage):
    works = two_stages_of_two_pairs()
    works[1] = dataclasses.replace(works[1], **damage)
    assert join(works) is None


def test_no_ranks_or_no_microbatches_give_nothing():
    assert join([]) is None
    assert join([work(microbatches=0)] * 2) is None


def test_no_gpu_is_busy_for_longer_than_its_group_took():
    rng = np.random.default_rng(0)
    for _ in range(200):
        works = [
            work(
                leaders=tuple(rng.integers(0, 12, rng.integers(0, 2)).tolist()),
                group_s=rng.uniform(1, 2),
                own_s=None if rng.random() < 0.1 else rng.uniform(0.1, 0.2),
            )
            for _ in range(12)
        ]
        joined = join(works)
        longest_s = joined.layout.group_maxima(np.array([one.group_s for one in works]))
        assert (joined.busy_s > 0).all()
        assert (joined.busy_s <= longest_s[joined.layout.group]).all()
