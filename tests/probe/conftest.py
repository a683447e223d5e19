import pytest
import torch.distributed as dist

from tests.probe import fake_hybrid, old_torch

old_torch.allow_fsdp2_on_cpu()


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def hybrid_rank():
    with fake_hybrid.one_of_four():
        yield
