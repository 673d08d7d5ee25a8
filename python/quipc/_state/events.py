"""Reports each instruction that this thread runs in followed code."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from quipc._errors import CompileError
from quipc._state.scope import is_followed


class Listener(Protocol):
    def enter(self, frame: FrameType) -> bool:
        """A function starts or resumes. Returns whether its instructions are wanted."""

    def step(self, frame: FrameType, offset: int) -> None:
        """The instruction is about to run."""

    def leave(self, frame: FrameType, result: Any) -> None:
        """The function returns, yields or, if that is reported at all, raises."""


def _is_followed(frame: FrameType) -> bool:
    return is_followed(frame.f_globals.get("__name__"))


class _Tracing:
    """Python 3.11's way, which slows all code down. A debugger or a coverage tool misses what runs meanwhile."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._hook = self._on_call

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not _is_followed(frame) or not self._listener.enter(frame):
            return None
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            self._listener.step(frame, frame.f_lasti)
        elif event == "return":
            self._listener.leave(frame, argument)
        return self._on_event

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._hook)
        try:
            yield
            if sys.gettrace() is not self._hook:
                raise CompileError("a debugger or sys.settrace took over inside the loss, which hides what that reads")
        finally:
            sys.settrace(previous)

    def unreported(self, function: Callable[..., Any], *args: Any) -> Any:
        hook = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*args)
        finally:
            sys.settrace(hook)


class _Monitoring:
    """That of Python 3.12 and later, which leaves other code at full speed."""

    _TOOL_IDS = (3, 4, 2, 1, 0, 5)

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._monitoring: Any = vars(sys)["monitoring"]
        # None while nothing is reported.
        self._thread: int | None = threading.get_ident()
        self._watched: dict[int, CodeType] = {}

    def _on_start(self, code: CodeType, *_: Any) -> Any:
        frame, events = sys._getframe(1), self._monitoring.events
        if not _is_followed(frame):
            return self._monitoring.DISABLE
        if threading.get_ident() == self._thread and self._listener.enter(frame) and id(code) not in self._watched:
            self._watched[id(code)] = code
            self._monitoring.set_local_events(self._tool, code, events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD)
        return None

    def _on_throw(self, *_: Any) -> None:
        frame = sys._getframe(1)
        if threading.get_ident() == self._thread and _is_followed(frame):
            self._listener.enter(frame)

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        self._listener.step(sys._getframe(1), offset)

    def _on_return(self, code: CodeType, offset: int, result: Any) -> None:
        self._listener.leave(sys._getframe(1), result)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        monitoring, events = self._monitoring, self._monitoring.events
        free = [tool for tool in self._TOOL_IDS if monitoring.get_tool(tool) is None]
        if not free:
            raise CompileError("other tools have taken all ids of sys.monitoring, and tracing the loss needs one")
        self._tool = free[0]
        callbacks = {
            events.PY_START: self._on_start,
            events.PY_RESUME: self._on_start,
            events.PY_THROW: self._on_throw,
            events.INSTRUCTION: self._on_instruction,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
        }
        monitoring.use_tool_id(self._tool, "quipc")
        try:
            for event, callback in callbacks.items():
                monitoring.register_callback(self._tool, event, callback)
            monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME | events.PY_THROW)
            yield
        finally:
            monitoring.set_events(self._tool, 0)
            for code in self._watched.values():
                monitoring.set_local_events(self._tool, code, 0)
            for event in callbacks:
                monitoring.register_callback(self._tool, event, None)
            monitoring.free_tool_id(self._tool)

    def unreported(self, function: Callable[..., Any], *args: Any) -> Any:
        thread, self._thread = self._thread, None
        try:
            return function(*args)
        finally:
            self._thread = thread


def events_for(listener: Listener) -> _Tracing | _Monitoring:
    return _Monitoring(listener) if sys.version_info >= (3, 12) else _Tracing(listener)
