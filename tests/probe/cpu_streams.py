"""Lets FSDP2 run on a CPU under an older torch."""

import torch


def complete():
    """In torch 2.6 a CPU's stream lacks these, which in later releases do nothing."""
    if not hasattr(torch.cpu.Stream, "record_event"):
        torch.cpu.Stream.record_event = lambda _stream: None
        torch.cpu.Stream.wait_event = lambda _stream, _event: None
