"""What a call does to the objects that it is given, where the callee is not followed."""

import contextvars
import datetime
import inspect
import io
import operator
import os
import random
import time
import types
import weakref
from typing import Any, NamedTuple

import numpy

from quipc._state.places import CONTAINERS, MISSING, RESULT, UNKNOWN, Place, is_a, namespace
from quipc._state.recorder import Awaited, Recorder, is_followed_function

_NATIVE_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_UNBOUND_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_TAKES_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CLOCKS = [getattr(time, name + unit) for name in ("time", "perf_counter", "monotonic") for unit in ("", "_ns")]
_SEEDED_AT_RANDOM = [random.Random, numpy.random.default_rng, numpy.random.RandomState, numpy.random.SeedSequence]
_SEEDED_AT_RANDOM += [numpy.random.PCG64, numpy.random.MT19937, numpy.random.Philox, numpy.random.SFC64]


class Super(NamedTuple):
    after: Any
    instance: Any


def _get_attribute(recorder: Recorder, owner: Any, name: Any, *default: Any) -> Any:
    if type(name) is not str:
        recorder.expose(owner)
        return _escape(recorder, *default)
    value = recorder.attribute(owner, name)
    if value is MISSING and default:
        return default[0]
    if value is UNKNOWN or type(value) is Awaited:
        _escape(recorder, *default)
    return value


def _has_attribute(recorder: Recorder, owner: Any, name: Any) -> Any:
    value = _get_attribute(recorder, owner, name)
    # Awaiting it keeps it from escaping. Its truth is then tested for nothing, which does no harm.
    return value if type(value) is Awaited else UNKNOWN


def _set_attribute(recorder: Recorder, owner: Any, name: Any, *value: Any, is_direct: bool = False) -> None:
    _escape(recorder, *value)
    if type(name) is str:
        recorder.store_attribute(owner, name, is_direct=is_direct)
    else:
        recorder.expect_edits(namespace(owner))


def _type(recorder: Recorder, *args: Any) -> Any:
    if len(args) == 1:
        recorder.note_type_of(args[0])
    if len(args) != 1 or args[0] is UNKNOWN:
        return _escape(recorder, *args)
    recorder.identify(args)
    return recorder.class_of(args[0])


def _is_instance(recorder: Recorder, value: Any, kinds: Any) -> Any:
    recorder.class_of(value)
    return _escape(recorder, kinds)


def _address(recorder: Recorder, value: Any) -> Any:
    recorder.addressed.append(value)
    return UNKNOWN


def _length(recorder: Recorder, value: Any) -> Any:
    recorder.measure(value, len)
    return UNKNOWN


def _text(recorder: Recorder, value: Any) -> Any:
    return str(value) if type(value) in (str, int) else _escape(recorder, value)


def _super(recorder: Recorder, *args: Any) -> Any:
    return Super(*args) if len(args) == 2 else _escape(recorder, *args)


def _escape(recorder: Recorder, *values: Any) -> Any:
    for value in values:
        recorder.escape(value)
    return UNKNOWN


def _read_clock(recorder: Recorder, *_: Any) -> Any:
    recorder.refuse("the loss reads the clock, which a compiled step would not do again. Read it outside loss_fn")


def _use_file(recorder: Recorder, *_: Any) -> Any:
    recorder.refuse(
        "the loss opens or reads a file, which a compiled step would not do again. Do that outside loss_fn; "
        "if it fills a cache, call the model once before compiling"
    )


def _draw(recorder: Recorder, *_: Any) -> Any:
    recorder.refuse_draw("the system's random source")


def _new_generator(recorder: Recorder, *args: Any) -> Any:
    if not args or args[0] is None:
        recorder.refuse_draw("a generator that it seeds at random")
    return _escape(recorder, *args)


_FUNCTIONS: dict[int, tuple[Any, range]] = {
    id(function): (model, range(least, most + 1))
    for functions, model, least, most in [
        ([getattr], _get_attribute, 2, 3),
        ([hasattr], _has_attribute, 2, 2),
        ([setattr], _set_attribute, 3, 3),
        ([delattr], _set_attribute, 2, 2),
        ([vars], lambda recorder, owner: recorder.attribute(owner, "__dict__"), 1, 1),
        ([type], _type, 1, 3),
        ([isinstance], _is_instance, 2, 2),
        ([callable], lambda recorder, value: UNKNOWN, 1, 1),
        ([id], _address, 1, 1),
        ([hash], lambda recorder, value: _escape(recorder, value, _address(recorder, value)), 1, 1),
        ([len], _length, 1, 1),
        ([str], _text, 1, 1),
        ([super], _super, 1, 2),
        (_CLOCKS, _read_clock, 0, 0),
        ([open], _use_file, 1, 8),
        ([os.urandom], _draw, 1, 1),
        (_SEEDED_AT_RANDOM, _new_generator, 0, 1),
    ]
    for function in functions  # type: ignore[attr-defined]
}


def _call_dictionary(recorder: Recorder, owner: Any, name: str, args: list[Any]) -> Any:
    if name in ("get", "__getitem__", "__contains__", "pop", "setdefault") and args:
        value = recorder.item(owner, args[0])
        if name in ("pop", "setdefault"):
            recorder.expect_edits(owner)
        if value is MISSING or value is UNKNOWN:
            return _escape(recorder, *args[1:])
        return UNKNOWN if name == "__contains__" else value
    if name in ("__setitem__", "__delitem__") and args:
        recorder.store_item(owner, args[0])
    elif name == "update":
        recorder.expect_edits(owner)
    else:
        recorder.escape(owner)
    return _escape(recorder, *args)


def _variable_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _call_native_method(recorder: Recorder, owner: Any, name: str, args: list[Any]) -> Any:
    if name == "__getattribute__" and len(args) == 1 and type(args[0]) is str:
        return recorder.attribute(owner, args[0], is_direct=True)
    if name in ("__setattr__", "__delattr__") and args:
        _set_attribute(recorder, owner, *args[:2], is_direct=True)
        return None
    if name in ("__reduce__", "__reduce_ex__", "__getstate__", "__getattribute__"):
        recorder.expose(owner)
    elif name == "clear" and is_a(owner, CONTAINERS):
        recorder.clear(owner)
    elif name == "append" and type(owner) is list:
        recorder.append_to(owner)
    elif is_a(owner, dict):
        return _call_dictionary(recorder, owner, name, args)
    elif is_a(owner, contextvars.ContextVar):
        place = Place(RESULT, owner, _variable_value)
        if name == "get":
            recorder.escape(recorder.read(place))
        else:
            recorder.write(place)
    elif is_a(owner, type) and issubclass(owner, datetime.date) and name in ("now", "utcnow", "today"):
        _read_clock(recorder)
    elif is_a(owner, io.IOBase) and name.startswith("read") and recorder.knows(owner):
        _use_file(recorder)
    elif name in ("start_new_thread", "start_joinable_thread"):
        recorder.refuse("the loss starts a thread, whose work a trace does not see. Do it in loss_fn's own thread")
    elif not is_a(owner, types.ModuleType):
        recorder.escape(owner)
    return _escape(recorder, *args)


def call(recorder: Recorder, callee: Any, args: list[Any]) -> Any:
    """Returns the result if it can be known. The values of keyword arguments come last in `args`."""
    model, counts = _FUNCTIONS.get(id(callee), (None, ()))
    if model and len(args) in counts:
        return model(recorder, *args)
    if type(callee) is types.MethodType:
        callee, args = callee.__func__, [callee.__self__, *args]
    if is_followed_function(callee):
        code = callee.__code__
        # It is seen to load the others.
        _escape(recorder, *(args[1:] if code.co_argcount else args) if code.co_flags & _TAKES_ANY_ARGUMENTS else ())
        return UNKNOWN if code.co_flags & _RUNS_LATER else Awaited(code)
    if is_a(callee, _NATIVE_METHODS):
        return _call_native_method(recorder, callee.__self__, callee.__name__, args)
    if is_a(callee, _UNBOUND_NATIVE_METHODS) and args:
        return _call_native_method(recorder, args[0], callee.__name__, args[1:])
    if is_a(callee, weakref.ref):
        return recorder.read(Place(RESULT, callee, operator.call))
    if is_a(callee, (operator.attrgetter, operator.methodcaller)):
        for value in args:
            recorder.expose(value)
    return _escape(recorder, *args)
