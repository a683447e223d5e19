"""What a driver's loop needs in its workers, under its first name."""

from raypower.protocol.messages import JobSpec, unpack

__all__ = ["JobSpec", "unpack"]
