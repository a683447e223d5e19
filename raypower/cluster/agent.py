"""The agent actor, under its first name."""

from raypower.agent.actor import NodeAgent, start_agent

__all__ = ["NodeAgent", "start_agent"]
