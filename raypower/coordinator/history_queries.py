"""Queries of the energy history. Each runs as a task on the head node, so that no actor waits."""

from pathlib import Path
from typing import Any

import ray

from raypower import actors
from raypower.config import ConfigError
from raypower.coordinator import store
from raypower.keeper.folder import check_private, state_root
from raypower.protocol import commands
from raypower.report.fields import Fields
from raypower.report.history import queries
from raypower.report.history.store import FILE, HistoryError


def answer(folder: Path, command: commands.Energy) -> Fields:
    """The result, or an `error`."""
    try:
        return queries.energy(
            folder, command.since_s, command.until_s, command.by, command.utc_offsets, command.level
        )
    except HistoryError as error:
        return {"error": str(error)}


def query_history(request: dict[str, Any]) -> dict[str, Any]:
    """Answers as a coordinator would, where none runs. To start one would take up its budgets."""
    command = commands.from_request(request)
    assert isinstance(command, commands.Energy)
    head = max(actors.live_nodes(), key=lambda node: "node:__internal_head__" in node["Resources"])
    task = ray.remote(answer_from_saved_state).options(**actors.placed_on(head["NodeID"]))
    return {"task": task.remote(command)}


def answer_from_saved_state(command: commands.Energy) -> Fields:
    """From the folder that a coordinator on this node would use. It creates nothing."""
    home = state_root() / store.FOLDER
    try:
        if home.exists():
            check_private(home)
        folder = Path(store.read(home).moved_to or home)
        # The last coordinator may have ended between saving `state_dir` and moving the history.
        if not (folder / FILE).exists():
            folder = home
    except (ConfigError, OSError) as error:
        return {"error": f"cannot find the energy history: {error}"}
    return answer(folder, command)
