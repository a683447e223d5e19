"""Megatron-Core's own GPT, data-parallel wrapper, optimizer and schedules, on CPUs."""

import functools
from importlib import import_module

import torch

from tests.probe import engine_loads as loads
from tests.probe.engine_shims import cpu_as_cuda

_WORDS = 16
_WIDTH = 8
_TOKENS = 4


def load():
    """Importing takes seconds, so it is done before the ranks are forked, and not by pytest."""
    import_module("megatron.core.models.gpt.gpt_layer_specs")
    import_module("megatron.core.optimizer")


def configure(tensor=1, stages=1, chunks=None, experts=1, bf16=False, **options):
    """Makes the process groups, and returns the model's settings."""
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(
        tensor, stages, chunks, expert_model_parallel_size=experts, create_gloo_process_groups=False
    )
    dtype = torch.bfloat16 if bf16 else torch.float32
    return TransformerConfig(
        num_layers=stages * (chunks or 1),
        hidden_size=_WIDTH,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=chunks,
        expert_model_parallel_size=experts,
        num_moe_experts=experts if experts > 1 else None,
        bf16=bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
        **options,
    )


def gpt(config, chunk):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.module import Float16Module

    place = {"ignore_virtual": False, "vp_stage": chunk}
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
        vocab_size=_WORDS,
        max_sequence_length=_TOKENS,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        share_embeddings_and_output_weights=True,
        vp_stage=chunk,
    )
    model.model_type = ModelType.encoder_or_decoder
    (layer,) = model.decoder.layers
    stage = parallel_state.get_pipeline_model_parallel_rank()
    # A rank's later part is the longer, so the parts must be told apart to add up right.
    share = 1.0 if chunk is None else (0.3, 0.7)[chunk]
    loads.take_time_before(layer.self_attention.linear_proj, share * loads.STAGES[stage])
    if config.num_moe_experts:
        loads.favour_some(layer.mlp.experts.local_experts[0])
    return Float16Module(config, model) if config.bf16 else model


def wrap(config, is_sharded):
    """Returns the rank's parts of the model, and their optimizer."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    reduction = DistributedDataParallelConfig(
        use_distributed_optimizer=is_sharded,
        overlap_grad_reduce=is_sharded,
        overlap_param_gather=is_sharded,
    )
    count = config.virtual_pipeline_model_parallel_size
    chunks = range(count) if count else [None]
    parts = [DistributedDataParallel(config, reduction, gpt(config, chunk)) for chunk in chunks]
    config.no_sync_func = [part.no_sync for part in parts] if count else parts[0].no_sync
    settings = OptimizerConfig(
        lr=0.01,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=is_sharded,
    )
    return parts, get_megatron_optimizer(settings, parts, use_gloo_process_groups=False)


def forward(batches, model):
    tokens = next(batches)
    positions = torch.arange(_TOKENS).unsqueeze(0)
    mask = torch.ones(1, 1, _TOKENS, _TOKENS, dtype=torch.bool).triu(1)
    return model(tokens, positions, mask, labels=tokens), loss_of


def loss_of(losses):
    """As in many of Megatron's scripts, each microbatch's loss is averaged over the replicas."""
    from megatron.core import parallel_state

    loss = losses.mean()
    mean = loss.detach().clone()
    torch.distributed.all_reduce(mean, group=parallel_state.get_data_parallel_group())
    return loss, {"loss": mean}


def batches(seed):
    random = torch.Generator().manual_seed(seed)
    while True:
        yield torch.randint(_WORDS, (1, _TOKENS), generator=random)


def train(is_sharded=False, stretch=1, before_loop=lambda: None, **layout):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    config = configure(**layout)
    parts, optimizer = wrap(config, is_sharded)
    has_stages = config.pipeline_model_parallel_size > 1
    # As in Megatron's own loop, the schedule is bound before the probe has seen the job.
    run_schedule = functools.partial(
        get_forward_backward_func(),
        forward_step_func=forward,
        data_iterator=[batches(parallel_state.get_data_parallel_rank()) for _ in parts],
        model=parts,
        num_microbatches=loads.MICROBATCHES if has_stages else 1,
        seq_length=_TOKENS,
        micro_batch_size=1,
    )
    before_loop()
    for number in loads.steps(has_stages, stretch):
        if number == loads.EVALUATED_STEP:
            with torch.no_grad():
                run_schedule(forward_only=True)
        for part in parts:
            part.zero_grad_buffer()
        optimizer.zero_grad()
        run_schedule()
        optimizer.step()
        yield parts


def job(**options):
    def run():
        with cpu_as_cuda():
            yield from train(**options)

    return run


def move_private_class():
    """As if a release had moved a private class that the probe wraps."""
    from megatron.core.distributed import param_and_grad_buffer

    del param_and_grad_buffer._ParamAndGradBucketGroup
    # No time of this job is looked at.
    loads.Loads.is_timed = False


# Where a time includes waits for peers, it varies with the machine's load. Longer layers hide that.
JOBS = {
    "megatron dp4": job(bf16=True, stretch=2),
    "megatron tp2 dp2": job(tensor=2, is_sharded=True),
    "megatron tp2 dp2, hidden": job(tensor=2, cuda_graph_impl="transformer_engine", stretch=4),
    "megatron ep2 dp2, all-to-all": job(experts=2, moe_token_dispatcher_type="alltoall"),
    "megatron ep2 dp2, all-gather": job(experts=2, moe_token_dispatcher_type="allgather"),
    "megatron pp2 dp2": job(stages=2, bf16=True, is_sharded=True),
    "megatron pp2 dp2, interleaved": job(stages=2, chunks=2),
    "megatron tp2 pp2": job(tensor=2, stages=2, stretch=4),
    "megatron, unknown release": job(stages=2, is_sharded=True, before_loop=move_private_class),
}
