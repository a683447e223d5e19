"""Lets Megatron-Core, which names CUDA outright, run on CPUs. None of this touches a collective."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

_MAKERS = ("tensor", "zeros", "ones", "empty")
_PLAIN_TYPE = torch.Tensor.type
_EVENT = SimpleNamespace(synchronize=lambda: None)
_STREAM = SimpleNamespace(record_event=lambda: _EVENT)


def _on_cpu(make):
    def call(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return call


def _cuda_type(tensor, *args):
    """The optimizer checks that a type's name says CUDA."""
    found = _PLAIN_TYPE(tensor, *args)
    return found if args else found.replace("torch.", "torch.cuda.")


def _to_host(tensor, as_numpy=False, **_):
    """Megatron's own function converts only the tensors that are on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


@contextlib.contextmanager
def cpu_as_cuda():
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    cuda = {
        "current_device": lambda: "cpu",
        "synchronize": lambda: None,
        "Stream": lambda **_: _STREAM,
        "current_stream": lambda: _STREAM,
        "stream": lambda _: contextlib.nullcontext(),
    }
    with (
        mock.patch.multiple(torch, **{name: _on_cpu(getattr(torch, name)) for name in _MAKERS}),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.Tensor, type=_cuda_type, cuda=lambda tensor: tensor),
        mock.patch.object(nn.Module, "cuda", lambda module, *_: module),
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
        mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _to_host),
        # Without Transformer Engine, the router uses this name and nothing defines it.
        mock.patch.object(moe_utils, "te_general_gemm", None, create=True),
    ):
        yield
