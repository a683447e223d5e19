"""See the package's docstring."""

from raypower.agent.actor import NodeAgent, start_agent

__all__ = ["NodeAgent", "start_agent"]
