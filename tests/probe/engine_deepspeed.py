"""DeepSpeed's pipeline engines, AutoTP, Ulysses and mixture of experts, on CPUs."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from tests.probe import engine_loads as loads

_WIDTH = 8
_TOKENS = 4


class Block(nn.Module):
    """`last` is where a rank meets the rest of its group, if the linears are not."""

    def __init__(self, share, last=None):
        super().__init__()
        self.up = nn.Linear(_WIDTH, _WIDTH)
        self.activation = nn.Tanh()
        self.down = nn.Linear(_WIDTH, _WIDTH)
        self.last = last or nn.Identity()
        loads.take_time_before(self.activation, share)

    def forward(self, inputs):
        return self.last(self.down(self.activation(self.up(inputs))))


class Experts(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Linear(_WIDTH, _WIDTH)
        self.mixture = MoE(_WIDTH, expert, num_experts=2, ep_size=2, min_capacity=1)
        loads.favour_some(self.mixture.deepspeed_moe.experts)

    def forward(self, inputs):
        return self.mixture(inputs)[0]


class Ulysses(nn.Module):
    def forward(self, inputs):
        from deepspeed.sequence.layer import DistributedAttention
        from deepspeed.utils import groups

        attend = DistributedAttention(torch.addcmul, groups._get_sequence_parallel_group())
        heads = inputs.unflatten(-1, (2, -1))
        return attend(heads, heads, heads, batch_dim_idx=1).flatten(-2)


def batches(seed):
    random = torch.Generator().manual_seed(seed)
    while True:
        yield torch.randn(_TOKENS, 1, _WIDTH, generator=random)


def load():
    """On CPUs DeepSpeed builds an extension, which is best done before the ranks are forked."""
    from deepspeed.comm.torch import build_shm_op

    build_shm_op()


def engine_of(model, microbatches, zero=0, mesh=None, **settings):
    import deepspeed

    settings |= {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": zero,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=settings, mesh_param=mesh
    )
    return engine


def pipeline(is_dual=False):
    from deepspeed import init_distributed
    from deepspeed.pipe import PipelineModule
    from deepspeed.runtime.pipe.dualpipev import DualPipeVModule

    init_distributed("gloo")
    light, heavy = loads.STAGES
    # Under DualPipeV a microbatch goes out through the ranks and comes back.
    shares = (0.3 * light, 0.3 * heavy, 0.7 * heavy, 0.7 * light) if is_dual else loads.STAGES
    model = (DualPipeVModule if is_dual else PipelineModule)(
        [Block(share) for share in shares],
        num_stages=2,
        loss_fn=nn.functional.mse_loss,
        partition_method="uniform",
    )
    engine = engine_of(model, loads.MICROBATCHES, zero=1)
    examples = ((batch, batch) for batch in batches(engine.grid.get_data_parallel_id()))
    for number in loads.steps(has_stages=True):
        if number == loads.EVALUATED_STEP:
            engine.eval_batch(examples)
        engine.train_batch(examples)
        yield [model]


def train(make_last=nn.Identity, **settings):
    model = nn.Sequential(Block(0.5, make_last()), Block(0.5, make_last()))
    engine = engine_of(model, 1, **settings)
    examples = batches(dist.get_rank() // 2)
    for number in loads.steps(has_stages=False):
        if number == loads.EVALUATED_STEP:
            with torch.no_grad():
                engine(next(examples))
        engine.backward(engine(next(examples)).square().sum())
        engine.step()
        yield [model]


def auto_tp(zero):
    layers = [
        {"patterns": [r".*up\.weight$"], "partition_type": "column"},
        {"patterns": [r".*down\.weight$"], "partition_type": "row"},
    ]
    plan = {"use_default_specs": False, "layer_specs": layers}
    return train(zero=zero, tensor_parallel={"autotp_size": 2, "partition_config": plan})


JOBS = {
    "deepspeed tp2 dp2, zero 2": functools.partial(auto_tp, 2),
    "deepspeed tp2 dp2, zero 3": functools.partial(auto_tp, 3),
    "deepspeed sp2 dp2": functools.partial(train, Ulysses, zero=1, mesh=(2, 2)),
    "deepspeed ep2 dp2": functools.partial(train, Experts),
    "deepspeed pp2 dp2": pipeline,
    "deepspeed pp2 dp2, dualpipev": functools.partial(pipeline, is_dual=True),
}
