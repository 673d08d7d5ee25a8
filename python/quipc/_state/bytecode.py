"""Tells a Recorder what each instruction does to which objects.

Python does not show its value stack, so each frame has a shadow of the top of it, in which a value may be UNKNOWN.
Whatever goes where the shadow cannot follow has *escaped*, and the recorder assumes the worst of it. An instruction
that is not listed here lets the whole shadow escape, so a new one in a later Python costs precision and nothing else.
"""

import dis
import functools
import importlib.util
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import nn

from quipc._state.calls import Super, call
from quipc._state.places import MISSING, UNKNOWN
from quipc._state.recorder import Awaited, Recorder
from quipc._state.scope import Scope, prepares_proxy_class, scope_of

# What Python pushes beside a callable that is not a method.
_NULL = object()
_NULL_COMES_FIRST = sys.version_info < (3, 13)
_MARKS_METHODS_IN_ARGUMENT = sys.version_info >= (3, 12)
_WALK = nn.Module.named_modules.__code__


class _Shadow:
    """Of one running function."""

    def __init__(self, frame: FrameType, recorder: Recorder, caller: "_Shadow | None") -> None:
        self.frame, self.recorder, self.caller = frame, recorder, caller
        self.instructions = _instructions(frame.f_code)
        self.stack: list[Any] = []
        # The function whose result the last instruction pushes, and where on the stack.
        self.awaited: tuple[Awaited, int] | None = None
        self.is_returning = False
        # An instruction with an extended argument may be reported twice.
        self.done_early: int | None = None
        self.imported: str | None = None

    def pop(self, count: int) -> list[Any]:
        start = max(len(self.stack) - count, 0)
        values, self.stack[start:] = self.stack[start:], []
        return [UNKNOWN] * (count - len(values)) + values

    def push(self, value: Any, *, to_call: bool = False) -> None:
        if to_call and _NULL_COMES_FIRST:
            self.stack.append(_NULL)
        if type(value) is Awaited:
            self.awaited, value = (value, len(self.stack)), UNKNOWN
        self.stack.append(UNKNOWN if value is MISSING else value)
        if to_call and not _NULL_COMES_FIRST:
            self.stack.append(_NULL)

    def escape(self, count: int) -> None:
        for value in self.pop(count):
            self.recorder.escape(value)

    def receive(self, code: CodeType, result: Any) -> bool:
        if self.awaited is None or not self.awaited[0].matches(code):
            return False
        self.recorder.escape(self.stack[self.awaited[1]])
        self.stack[self.awaited[1]] = result
        return True

    def local(self, name: str) -> Any:
        return self.recorder.original(self.frame.f_locals.get(name, UNKNOWN))


Handler = Callable[[_Shadow, dis.Instruction], None]
_HANDLERS: dict[str, Handler] = {}


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def _unlisted(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.escape(len(shadow.stack))


@_handles("NOP NOT_TAKEN RESUME PRECALL KW_NAMES JUMP_FORWARD JUMP_BACKWARD DELETE_FAST")
def _nothing(shadow: _Shadow, instruction: dis.Instruction) -> None:
    pass


@_handles("""
    POP_TOP STORE_FAST POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
""")
def _drop(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.pop(1)


@_handles("""
    BINARY_OP BINARY_SLICE COMPARE_OP UNARY_NEGATIVE UNARY_INVERT GET_ITER FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC
    CONVERT_VALUE BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE BUILD_STRING MAKE_FUNCTION
""")
def _compute(shadow: _Shadow, instruction: dis.Instruction) -> None:
    if instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
        _subscript(shadow, instruction)
        return
    operands = shadow.pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
    for operand in operands:
        shadow.recorder.escape(operand)
    shadow.push(_name_or_index(instruction, operands))


def _name_or_index(instruction: dis.Instruction, operands: list[Any]) -> Any:
    """Knowing these saves assuming that any attribute, or any element, is read."""
    kinds, name = set(map(type, operands)), instruction.opname
    if not operands or not kinds <= {str, int}:
        return UNKNOWN
    if name == "BUILD_TUPLE":
        return tuple(operands)
    if name in ("BUILD_STRING", "FORMAT_SIMPLE") or (name == "FORMAT_VALUE" and not instruction.arg):
        return "".join(map(str, operands))
    if name == "BINARY_OP" and instruction.argrepr in ("+", "+=") and len(kinds) == 1:
        return operands[0] + operands[1]
    if name == "BINARY_OP" and instruction.argrepr in ("-", "-=") and kinds == {int}:
        return operands[0] - operands[1]
    return UNKNOWN


@_handles("PUSH_NULL")
def _push_null(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.stack.append(_NULL)


@_handles("COPY")
def _copy(shadow: _Shadow, instruction: dis.Instruction) -> None:
    values = shadow.pop(instruction.argval)
    shadow.stack += [*values, values[0]]


@_handles("SWAP")
def _swap(shadow: _Shadow, instruction: dis.Instruction) -> None:
    deepest, *between, top = shadow.pop(instruction.argval)
    shadow.stack += [top, *between, deepest]


@_handles("LOAD_CONST LOAD_SMALL_INT")
def _load_constant(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.push(instruction.argval)


@_handles(
    "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_CLOSURE"
)
def _load_local(shadow: _Shadow, instruction: dis.Instruction) -> None:
    code, names = shadow.frame.f_code, instruction.argval
    for name in names if isinstance(names, tuple) else (names,):
        shadow.push(UNKNOWN if name in code.co_cellvars or name in code.co_freevars else shadow.local(name))


@_handles("STORE_FAST_STORE_FAST")
def _store_two_locals(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.pop(2)


@_handles("LOAD_DEREF")
def _load_cell(shadow: _Shadow, instruction: dis.Instruction) -> None:
    for place in _cells(shadow, instruction.argval):
        shadow.recorder.read(place, instruction.argval)
    shadow.push(shadow.local(instruction.argval))


@_handles("STORE_DEREF")
def _store_cell(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.pop(1)
    cells = _cells(shadow, instruction.argval)
    for place in cells:
        shadow.recorder.write(place, instruction.argval, is_certain=len(cells) == 1)


def _cells(shadow: _Shadow, name: str) -> list[Any]:
    if name not in shadow.frame.f_code.co_freevars:
        return []
    return shadow.recorder.cells(name, shadow.frame.f_locals.get(name, MISSING))


@_handles("LOAD_GLOBAL LOAD_NAME")
def _load_global(shadow: _Shadow, instruction: dis.Instruction) -> None:
    frame, name, is_global = shadow.frame, instruction.argval, instruction.opname == "LOAD_GLOBAL"
    value = MISSING if is_global or frame.f_locals is frame.f_globals else frame.f_locals.get(name, MISSING)
    if value is MISSING:
        value = shadow.recorder.item(frame.f_globals, name)
    if value is MISSING:
        value = frame.f_builtins.get(name, MISSING)
    shadow.push(value, to_call=is_global and bool((instruction.arg or 0) & 1))


@_handles("STORE_GLOBAL DELETE_GLOBAL")
def _store_global(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.pop(instruction.opname == "STORE_GLOBAL")
    shadow.recorder.store_item(shadow.frame.f_globals, instruction.argval)


@_handles("IMPORT_NAME")
def _import(shadow: _Shadow, instruction: dis.Instruction) -> None:
    level, _ = shadow.pop(2)
    name = "." * level + instruction.argval if isinstance(level, int) else instruction.argval
    try:
        shadow.imported = importlib.util.resolve_name(name, shadow.frame.f_globals.get("__package__"))
    except ImportError:
        shadow.imported = None
    shadow.push(UNKNOWN)


@_handles("IMPORT_FROM")
def _import_from(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.push(shadow.recorder.attribute(sys.modules.get(shadow.imported or "", UNKNOWN), instruction.argval))


@_handles("LOAD_ATTR LOAD_METHOD")
def _load_attribute(shadow: _Shadow, instruction: dis.Instruction) -> None:
    (owner,), name = shadow.pop(1), instruction.argval
    is_method = (instruction.arg or 0) & 1 if _MARKS_METHODS_IN_ARGUMENT else instruction.opname == "LOAD_METHOD"
    if type(owner) is Super:
        value = shadow.recorder.inherited(owner.instance, name, owner.after)
    else:
        value = shadow.recorder.attribute(owner, name)
    shadow.push(value, to_call=bool(is_method))


@_handles("LOAD_SUPER_ATTR")
def _load_inherited(shadow: _Shadow, instruction: dis.Instruction) -> None:
    _, after, instance = shadow.pop(3)
    value = shadow.recorder.inherited(instance, instruction.argval, after)
    shadow.push(value, to_call=bool((instruction.arg or 0) & 1))


@_handles("STORE_ATTR DELETE_ATTR")
def _store_attribute(shadow: _Shadow, instruction: dis.Instruction) -> None:
    (owner,) = shadow.pop(1)
    shadow.escape(instruction.opname == "STORE_ATTR")
    shadow.recorder.store_attribute(owner, instruction.argval)


@_handles("BINARY_SUBSCR")
def _subscript(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.push(shadow.recorder.subscript(*shadow.pop(2)))


@_handles("STORE_SUBSCR DELETE_SUBSCR")
def _store_subscript(shadow: _Shadow, instruction: dis.Instruction) -> None:
    owner, key = shadow.pop(2)
    is_store = instruction.opname == "STORE_SUBSCR"
    shadow.escape(is_store)
    if is_store or isinstance(owner, dict):
        shadow.recorder.store_item(owner, key)
    else:
        shadow.recorder.escape(owner)


@_handles("MATCH_CLASS")
def _match_class(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.recorder.expose(shadow.pop(3)[0])
    shadow.push(UNKNOWN)


@_handles("CONTAINS_OP")
def _contains(shadow: _Shadow, instruction: dis.Instruction) -> None:
    key, owner = shadow.pop(2)
    shadow.recorder.contains(owner, key)
    shadow.push(UNKNOWN)


@_handles("IS_OP")
def _is(shadow: _Shadow, instruction: dis.Instruction) -> None:
    values = shadow.pop(2)
    if not any(value is None for value in values):
        shadow.recorder.identify(values)
    shadow.push(UNKNOWN)


@_handles("""
    TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
""")
def _test(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.recorder.measure(shadow.pop(1)[0], bool)
    if not instruction.opname.startswith("POP_JUMP"):
        shadow.push(UNKNOWN)


@_handles("CALL CALL_KW")
def _call(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.pop(instruction.opname == "CALL_KW")
    callee, *args = (value for value in shadow.pop(instruction.argval + 2) if value is not _NULL)
    if callee is super and not args:
        args = [shadow.local("__class__"), shadow.local(shadow.frame.f_code.co_varnames[0])]
    shadow.push(shadow.frame.f_globals if callee is globals else call(shadow.recorder, callee, args))


@_handles("RETURN_VALUE RETURN_CONST")
def _return(shadow: _Shadow, instruction: dis.Instruction) -> None:
    shadow.is_returning = True


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> dict[int, tuple[Handler, dis.Instruction]]:
    """By offset. That of an extended argument leads to the instruction that it extends."""
    table, offsets = {}, []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            table.update(dict.fromkeys(offsets, (_HANDLERS.get(instruction.opname, _unlisted), instruction)))
            offsets = []
    return table


class Interpreter:
    """A Listener."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._shadows: dict[FrameType, _Shadow] = {}

    def enter(self, frame: FrameType) -> bool:
        if frame.f_code is _WALK and self._recorder.walk(frame):
            return False
        caller = frame.f_back
        if scope_of(frame.f_globals.get("__name__")) is Scope.STANDARD and caller not in self._shadows:
            return False
        if prepares_proxy_class(frame):
            return False
        while caller is not None and caller is not self._recorder.outermost and caller not in self._shadows:
            if scope_of(caller.f_globals.get("__name__")) is Scope.MUTED or prepares_proxy_class(caller):
                return False
            caller = caller.f_back
        shadow = self._shadows[frame] = _Shadow(frame, self._recorder, self._shadows.get(caller) if caller else None)
        code, self._recorder.frame = frame.f_code, frame
        self._recorder.anchor_globals(frame.f_globals)
        if code.co_argcount and code.co_name.startswith("__"):  # no instruction looks these methods up
            self._recorder.class_attribute(type(shadow.local(code.co_varnames[0])), code.co_name)
        return True

    def step(self, frame: FrameType, offset: int) -> None:
        shadow = self._shadows.get(frame)
        if shadow is None:
            return
        handler, instruction = shadow.instructions[offset]
        is_done, shadow.done_early = shadow.done_early == instruction.offset, None
        if offset != instruction.offset:
            shadow.done_early = instruction.offset
        if not is_done:
            shadow.awaited, self._recorder.frame = None, frame
            handler(shadow, instruction)

    def leave(self, frame: FrameType, result: Any) -> None:
        shadow = self._shadows.pop(frame, None)
        if shadow is None:
            return
        result = self._recorder.original(result)
        if shadow.is_returning:
            self._recorder.returned(frame.f_code, result)
        if not (shadow.is_returning and shadow.caller and shadow.caller.receive(frame.f_code, result)):
            self._recorder.escape(result)
