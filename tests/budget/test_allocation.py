import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from raypower.budget.allocation import Demand, allocate
from raypower.budget.limits import Limit


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_the_shares_of_a_limit_never_add_up_to_more_than_it(seed):
    random = np.random.default_rng(seed)
    groups = [g for size in (2, 4, 12) for g in np.split(np.arange(12), 12 // size)]
    limits = [Limit(group, len(group) * random.uniform(200, 750)) for group in groups]
    owner = random.integers(0, 4, 12)
    jobs = [
        Demand(
            gpus=own,
            floor_w=np.full(len(own), 200.0),
            wish_w=random.uniform(200, 700, len(own)),
            most_w=np.full(len(own), 700.0),
            priority=int(random.integers(2)),
            guaranteed_w=len(own) * random.uniform(0, 500),
        )
        for job in range(3)
        if len(own := np.flatnonzero(owner == job))
    ]
    least_w = np.full(12, 200.0)
    made = allocate(limits, jobs, least_w, random.uniform(0, 500, 12), least_w + 450)
    assert (made.caps_w >= 200).all() and (made.caps_w <= 700).all()
    shares = [iter(own) for own in made.shares]
    for group, limit_w in limits:
        given_w = sum(
            next(own).limit_w
            for job, own in zip(jobs, shares, strict=True)
            if np.isin(job.gpus, group).any()
        )
        assert given_w + made.caps_w[group][owner[group] == 3].sum() <= limit_w + 1e-6
