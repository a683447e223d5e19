"""Looks for functional collectives in a job that seems to be parallel only by data.

Context parallelism splits no parameter, so nothing else need show it.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from raypower.probe.hooks import Undo
from raypower.probe.hybrid import functional
from raypower.probe.hybrid.wrappers import Wrappers

log = logging.getLogger("raypower")


def watch_collectives(on_collective: Callable[[], None]) -> Undo:
    """Report each that has other ranks in it. If that cannot be done, the job keeps its marks."""

    def on_launch(operator: functional.Operator, *args: Any, **kwargs: Any) -> bool:
        if operator.group(args, kwargs).size() > 1:
            on_collective()
        return False

    wrappers = Wrappers(functools.partial(log.debug, "raypower: collectives cannot be seen: %s"))
    try:
        for operator in functional.collectives():
            before = functools.partial(on_launch, operator)
            wrappers.add(operator.owner, functional.CALL, before, lambda _: None)
        wrappers.put_on()
    except Exception as error:
        wrappers.fail(error)
    return wrappers.close
