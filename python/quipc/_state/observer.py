"""What a trace tells whoever follows the loss."""

import contextlib
from collections.abc import Callable
from typing import Any


class Observer:
    """Hears what the guard does for the loss. This one ignores it."""

    def unreported(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def knows(self, value: object) -> bool:
        """Whether the object may have been there before the trace."""
        return True

    def note_function(self, function: type) -> None:
        pass

    def in_backward(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
