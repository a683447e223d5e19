"""The agent actor, under its first name."""

from raypower.agent.actor import NodeAgent

__all__ = ["NodeAgent"]
