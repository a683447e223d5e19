"""Wrappers that are cheap to put on and take off, so that they cost only while they sample."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

# It gets the function's arguments, and says whether it wants to hear of the call's end.
Before = Callable[..., bool]
# It gets the function's result, or None if that raised.
After = Callable[[Any], None]

_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class Wrappers:
    """A set that goes on and off together. The first error of a callback closes it.

    While it is pinned, it stays on. It is cheaper if its functions are known to be called only
    outside `torch.compile`, and so not `may_be_traced`.
    """

    def __init__(
        self, on_error: Callable[[Exception], None], *, may_be_traced: bool = True
    ) -> None:
        self.may_be_traced = may_be_traced
        self._on_error = on_error
        self._wrappers: list[_Wrapper] = []
        self._is_on = False
        self.is_pinned = False
        self.is_closed = False

    def add(
        self, owner: Any, name: Hashable, before: Before, after: After, *, is_kept: bool = False
    ) -> None:
        """`owner` is a class, a module, an object or a dict. `is_kept` is for `drop_unused`."""
        self._wrappers.append(_Wrapper(self, owner, name, before, after, is_used=is_kept))

    def put_on(self) -> None:
        if self._is_on or self.is_closed:
            return
        self._is_on = True
        for wrapper in self._wrappers:
            wrapper.put_on()

    def take_off(self) -> None:
        if self.is_pinned or not self._is_on:
            return
        self._is_on = False
        for wrapper in self._wrappers:
            wrapper.take_off()

    def drop_unused(self) -> None:
        """Forget those of which no call has been followed to its end."""
        for wrapper in self._wrappers:
            if not wrapper.is_used:
                wrapper.take_off()
        self._wrappers = [wrapper for wrapper in self._wrappers if wrapper.is_used]

    def close(self) -> None:
        self.is_closed = True
        self.is_pinned = False
        self.take_off()

    def fail(self, error: Exception) -> None:
        if not self.is_closed:
            self.close()
            self._on_error(error)


class _StandIn:
    """Takes the place of an operator's function, and has that function's hash.

    An operator's own hash is its function's. Inductor and selective checkpointing keep operators
    in tables, and would miscompile or crash if they did not find them there.
    """

    def __init__(self, call: Callable[..., Any], function: Any) -> None:
        self._call = call
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


class _Wrapper:
    def __init__(
        self,
        wrappers: Wrappers,
        owner: Any,
        name: Any,
        before: Before,
        after: After,
        *,
        is_used: bool,
    ) -> None:
        self._owner = owner
        self._name = name
        self._table = owner if isinstance(owner, dict) else vars(owner)
        self._function = self._look_up()
        # What the owner itself had. That is None if it inherits the function.
        self._found: Any = None
        self._is_on = False
        self.is_used = is_used
        may_be_traced = wrappers.may_be_traced

        def call(*args: Any, **kwargs: Any) -> Any:
            is_followed = False
            try:
                if not (wrappers.is_closed or (may_be_traced and torch.compiler.is_compiling())):
                    is_followed = before(*args, **kwargs)
            except Exception as error:
                wrappers.fail(error)
            if not is_followed:
                return self._function(*args, **kwargs)
            self.is_used = True
            result = None
            try:
                result = self._function(*args, **kwargs)
                return result
            finally:
                try:
                    after(result)
                except Exception as error:
                    wrappers.fail(error)

        # Otherwise torch.compile would take this for the user's code, and compile it.
        self._call = torch.compiler.disable(call) if may_be_traced else call
        self._installed = self._call

    def put_on(self) -> None:
        if self._is_on:
            return
        self._found = self._table.get(self._name)
        self._function = self._look_up()
        if isinstance(self._owner, _OPERATORS):
            self._installed = _StandIn(self._call, self._function)
        self._set(self._installed)
        self._is_on = True

    def take_off(self) -> None:
        # Whoever has wrapped it since must keep their wrapper, so this one stays under theirs.
        if self._table.get(self._name) is not self._installed:
            return
        self._is_on = False
        if self._found is None:
            delattr(self._owner, self._name)
        else:
            self._set(self._found)

    def _look_up(self) -> Any:
        if self._table is self._owner:
            return self._table[self._name]
        return getattr(self._owner, self._name)

    def _set(self, function: Any) -> None:
        if self._table is self._owner:
            self._table[self._name] = function
        else:
            setattr(self._owner, self._name, function)
