"""Lets the tests run under torch 2.6, which supports FSDP2 only on a GPU."""

import torch
import torch.distributed.fsdp

# So that `parallelize_module` splits each rank's own weights, as it always does in torch 2.6.
OWN_WEIGHTS = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}


def allow_fsdp2_on_cpu():
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    # In later releases a CPU's stream has these, and they do nothing.
    torch.cpu.Stream.record_event = lambda _stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda _stream, _event: None

    # On a CPU, autograd takes an all-gather's copy for a change to the weights. `.data` hides it.
    copy = torch.ops.fsdp.split_with_sizes_copy

    def copy_unseen(*args, out, **kwargs):
        copy(*args, out=[tensor.data for tensor in out], **kwargs)

    # The compiler asks every operator for its overloads. The stand-in has none.
    copy_unseen.overloads = list
    torch.ops.fsdp.split_with_sizes_copy = copy_unseen
