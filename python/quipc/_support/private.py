"""Every private name of another package that quipc uses. A release of theirs may change any of them."""

import contextlib
import functools
import json
import logging
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self
from unittest import mock

import sympy
import torch
import torch.utils.checkpoint
from torch import nn
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch._decomp import decomposition_table as decomposition_table
from torch._export.passes import replace_set_grad_with_hop_pass
from torch._export.serde import schema, serialize, union
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd.function import FunctionMeta, _is_setup_context_defined
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.nn.modules import module as module_globals
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy import functions as sympy_functions

Patch = contextlib.AbstractContextManager[object]
Hooks = dict[Any, Any]


@contextlib.contextmanager
def replacing(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    """For a while, and past any `__setattr__`."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)


# Tensors

# Descriptors, which pass by a subclass's `__getattribute__`.
version: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_version"].__get__
requires_grad: Callable[[torch.Tensor], bool] = vars(torch._C.TensorBase)["requires_grad"].__get__
base_of: Callable[[torch.Tensor], torch.Tensor | None] = vars(torch._C.TensorBase)["_base"].__get__
# Takes a `storage_identity`, of a storage that must be alive.
storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count
TENSOR_HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
increment_version = torch._C._increment_version
# Takes a GPU's index. PyTorch's builds for the CPU lack it.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunction
without_dispatch_modes: Callable[[], Any] = _disable_current_modes
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
# The public switches raise once anything has imported PyTorch's testing package.
set_cudnn_enabled, set_mkldnn_enabled = torch._C._set_cudnn_enabled, torch._C._set_mkldnn_enabled
without_autocast = torch._C._DisableAutocast
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def set_layout(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """For a tensor that `make_wrapper_subclass` has made."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        wrapper.as_strided_(like.shape, like.stride(), 0)


def attributes_of_fake(tensor: FakeTensor) -> dict[str, Any]:
    """But for one that is a new object in each of a graph's inputs."""
    return {name: value for name, value in vars(tensor).items() if name != "dispatch_keys"}


def without_mode(mode: torch.overrides.TorchFunctionMode) -> Patch:
    """If it is the innermost one."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


def count_modes() -> tuple[int, int]:
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(totals: list[torch.Tensor], terms: list[torch.Tensor]) -> None:
    if totals:
        torch._foreach_add_(totals, terms)


def multiply_each(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def is_dynamo_compiling() -> bool:
    """Unlike `torch.compiler.is_compiling`, also while it looks into why its guards have failed."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch._dynamo.convert_frame":
        frame = frame.f_back
    return frame is not None


def storage_identity(tensor: torch.Tensor) -> int:
    """Tells storages apart even where they have no address."""
    return int(tensor.untyped_storage()._cdata)


def forbid_access(tensor: torch.Tensor, message: str) -> None:
    """Makes any C++ that asks for its storage's address raise, for good. PyTorch 2.11's builds for the CPU cannot."""
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(storage_identity(tensor), message)


def tensor_hooks(tensor: torch.Tensor) -> tuple[Hooks | None, ...]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def saved_tensor_hooks() -> tuple[Callable[..., Any], ...] | None:
    """Those that autograd would now pack and unpack with."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Modules. These tables are the module's own, not copies.

parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
CHILDREN_KEY = "_modules"
MODULE_TABLE_KEYS = ("_parameters", "_buffers", CHILDREN_KEY)
# A recurrent layer lists its parameters again whenever they are others.
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")
# A call may add to these, as transformers does to collect hidden states.
FORWARD_HOOKS_KEY = "_forward_hooks"


def replacing_call(module: nn.Module, function: Callable[..., Any]) -> Patch:
    """Calling the module then runs neither `forward` nor its hooks."""
    return replacing(module, {"_compiled_call_impl": function})


def backward_hooks(module: nn.Module) -> tuple[Hooks, ...]:
    return module._backward_hooks, module._backward_pre_hooks


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, and no hooks."""
    own = module._forward_hooks, module._forward_pre_hooks, *backward_hooks(module)
    return "forward" not in vars(module) and not any((*own, *global_forward_hooks(), *global_backward_hooks()))


def global_forward_hooks() -> tuple[Hooks, ...]:
    return module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks


def global_backward_hooks() -> tuple[Hooks, ...]:
    return module_globals._global_backward_hooks, module_globals._global_backward_pre_hooks


class ConvertingModule(nn.Module):
    """Has a say in `to`, `half`, `cuda` and their like."""

    def converting(self) -> Patch:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        with self.converting():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


# Optimizers and ranks


def step_hooks(optimizer: Optimizer) -> tuple[Hooks, ...]:
    """The optimizer's own, and those of all optimizers."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def note_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler warns that it was stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def gloo_group(store: Any, rank: int, count: int, timeout: Any, address: str | None) -> Any:
    """Listens at that address, or else where Gloo chooses."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, count, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, count, options)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


# Ops

TO_COPY, READ_SCALAR = torch.ops.aten._to_copy.default, torch.ops.aten._local_scalar_dense.default
FOREACH_PREFIX = "_foreach_"
schema_of: Callable[[OpOverload], Any] = operator.attrgetter("_schema")
overload_name: Callable[[OpOverload], str] = operator.attrgetter("_overloadname")


def is_composite(op: OpOverload) -> bool:
    return bool(op._can_decompose())


def function_class(node: Any) -> Any:
    """The `autograd.Function` that made a node of the autograd graph."""
    return node._forward_cls


def has_setup_context(function: Any) -> bool:
    return bool(_is_setup_context_defined(function.setup_context))


# Export

SerializeError = serialize.SerializeError
# The starts of the targets that repeat in a graph what its guards say.
SIZE_ASSERTIONS = ("torch.ops.aten._assert_scalar.", "torch.ops.aten.sym_constrain_range")
_SYMBOLIC_OPERATIONS = "wrap_int add sub mul mod int_floordiv eq ne lt le gt ge sym_and sym_or sym_min sym_max".split()  # noqa: SIM905


def scalar_type_number(dtype: torch.dtype) -> int:
    """In that JSON."""
    return int(serialize._TORCH_TO_SERIALIZE_DTYPE[dtype])


def _remembering_descriptions() -> Patch:
    """A graph has thousands of tensors but few kinds, whose sizes are slow to print."""
    original, known = serialize.serialize_tensor_meta, dict[object, Any]()

    def describe(tensor: torch.Tensor) -> Any:
        numbers: list[Any] = [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
        sizes = (size.node._expr if isinstance(size, torch.SymInt) else size for size in numbers)
        if (key := (tensor.dtype, tensor.device, tensor.requires_grad, *sizes)) not in known:
            known[key] = serialize._dataclass_to_dict(original(tensor))
        return known[key]

    return mock.patch.object(
        serialize, "serialize_tensor_meta", lambda t: describe(t) if t.layout == torch.strided else original(t)
    )


def _create_union(kind: Any, /, **field: Any) -> Any:
    """PyTorch's own sets and checks some thirty fields that are then never read."""
    created = object.__new__(kind)
    vars(created).update(field, _type=next(iter(field)))
    return created


def _describe_node(node: torch.fx.Node) -> dict[str, str]:
    """The metadata that the compiler reads. The modules around the innermost would be half of a graph's text."""
    modules = list((node.meta.get("nn_module_stack") or {}).items())[-1:]
    notes = {
        "stack_trace": node.meta.get("stack_trace"),
        "nn_module_stack": "".join(f"{key},{path},{kind}" for key, (path, kind) in modules),
        "torch_fn": serialize.ST_DELIMITER.join(node.meta.get("torch_fn") or ()),
    }
    return {name: text for name, text in notes.items() if text}


def _fields_of(value: Any) -> Any:
    """For JSON's encoder, which is many times as fast as PyTorch's walk. That spells the floats that JSON lacks."""
    fields = {name: field for name, field in vars(value).items() if name != "_type"}
    items = (item for field in fields.values() for item in (field if type(field) is list else [field]))
    return serialize._dataclass_to_dict(value) if any(isinstance(item, float) for item in items) else fields


def serialize_program(program: ExportedProgram) -> bytes:
    """The JSON that `torch.export.save` writes, with less metadata and without touching a weight."""
    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    major, minor = schema.SCHEMA_VERSION
    with (
        _remembering_descriptions(),
        replacing(serializer, {"serialize_metadata": _describe_node}),
        mock.patch.object(union._Union, "create", classmethod(_create_union)),
        # It prints each graph for a log that is off.
        mock.patch.object(torch.fx.GraphModule, "print_readable", return_value=""),
    ):
        graph_module = serializer.serialize(program.graph_module)
        ranges = serialize.serialize_range_constraints(program.range_constraints)
    exported = schema.ExportedProgram(
        graph_module=graph_module,
        opset_version={"aten": torch._C._get_max_operator_version()},
        range_constraints=ranges,
        schema_version=schema.SchemaVersion(major=major, minor=minor),
        verifiers=[verifier.dialect for verifier in program.verifiers],
        torch_version=torch.__version__,
    )
    return json.dumps(
        exported, default=_fields_of, allow_nan=False, check_circular=False, separators=(",", ":")
    ).encode()


def parse_formula(text: str) -> Any:
    """The SymPy expression of a symbolic size in that JSON."""
    return sympy.sympify(text, locals=dict(vars(sympy_functions)))


@contextlib.contextmanager
def remembering_formulas() -> Iterator[None]:
    """For one export with symbols. Every layer works out the same sizes, which would double the export's time."""

    def remembering(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        results: dict[object, Any] = {}

        def remembered(node: Any, other: Any) -> Any:
            operand = (other._expr, other.pytype) if type(other) is SymNode else other
            key = node._expr, node.pytype, operand, proxy_tensor.get_proxy_mode() is None
            if (result := results.get(key)) is None or result.shape_env is not node.shape_env:
                result = results[key] = method(node, other)
            return result

        return remembered

    def validate(mode: Any, op: Any, args: Any, kwargs: Any) -> None:
        # Its operand is a temporary, so nothing can tell that a result from the cache is no view of it.
        if op is not torch.ops.aten._unsafe_view.default or torch.SymInt not in map(type, args[1]):
            original(mode, op, args, kwargs)

    original = FakeTensorMode._validate_cache_key
    with contextlib.ExitStack() as stack:
        for name in _SYMBOLIC_OPERATIONS:
            stack.enter_context(mock.patch.object(SymNode, name, remembering(getattr(SymNode, name))))
        stack.enter_context(mock.patch.object(FakeTensorMode, "_validate_cache_key", validate))
        yield


@contextlib.contextmanager
def without_needless_work() -> Iterator[None]:
    """Export describes each tensor twice, and compiles each graph to Python a dozen times. Neither is read."""
    recompile = torch.fx.GraphModule.recompile

    def compile_and_run(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        recompile(module)
        return module.forward(*args, **kwargs)

    def compile_on_first_call(module: torch.fx.GraphModule) -> None:
        type(module).forward = compile_and_run  # each has a class of its own

    with (
        mock.patch.object(torch.fx.GraphModule, "recompile", compile_on_first_call),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None),  # noqa: PT008 (a mock keeps them)
    ):
        yield


def keeping_no_grad_under_autocast() -> Patch:
    """Export cuts a graph where the grad mode changes, and drops a change that is not the first node of its piece."""

    def changes_mode(node: Any, omit_if_same_with_ambient: bool = False) -> bool:
        if node.op != "call_module":
            return False
        piece = getattr(node.graph.owning_module, node.target).graph
        switches = piece.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        return any(not omit_if_same_with_ambient or own.args[0] != torch.is_grad_enabled() for own in switches)

    return mock.patch.object(replace_set_grad_with_hop_pass, "_is_set_grad_enabled_sub_mod", changes_mode)


def without_logged_failures() -> Patch:
    """PyTorch prints the traceback of an op that refuses its fake operands, even if the error is then caught."""
    return mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


def forget_last_export() -> None:
    """PyTorch keeps its graph, and with that an alias of each tensor that the model does not register."""
    proxy_tensor._FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT.clear()


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Real tensors then compute as usual, and nothing is recorded."""
    with without_torch_function(), _disable_current_modes():
        yield


def active_tracer() -> Any:
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


# Interceptions


def intercepting_functions(is_wanted: Callable[[], bool], replacement: Callable[..., Any]) -> Patch:
    """Gives `Function.apply(*args)` the result of `replacement(function, *args)`, called in the caller's grad mode.

    `apply` cannot be replaced, as it may be native code that users have bound early. But in every call it asks the
    class first for its kind of node, and then for its `forward`.
    """
    applying: dict[type, bool] = {}

    def look_up(function: Any, name: str) -> Any:
        if name == "_backward_cls" and is_wanted():
            applying[function] = torch.is_grad_enabled()
        elif name == "forward" and function in applying and is_wanted():
            return functools.partial(forward, function, applying.pop(function))
        return type.__getattribute__(function, name)

    def forward(function: Any, is_grad_enabled: bool, *args: Any, **kwargs: Any) -> Any:
        context, args = (None, args) if has_setup_context(function) else (args[0], args[1:])
        with without_torch_function():  # export has not seen `apply` switch it off either
            torch._C._set_grad_enabled(is_grad_enabled)
        result = replacement(function, *args, **kwargs)
        if context is not None:
            tensors = [value for value in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(value)]
            context.mark_non_differentiable(*(tensor for tensor in tensors if not tensor.requires_grad))
        return result

    return mock.patch.object(FunctionMeta, "__getattribute__", look_up)


def intercepting_ops(replacement: Callable[..., Any]) -> Patch:
    """Export records what `replacement(mode, op, args, kwargs)` does, or the op itself after NotImplemented."""
    original = proxy_tensor.maybe_handle_decomp

    def handle(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        result = replacement(mode, op, args, kwargs) if isinstance(op, OpOverload) else NotImplemented
        return original(mode, op, args, kwargs) if result is NotImplemented else result

    return mock.patch.object(proxy_tensor, "maybe_handle_decomp", handle)


@contextlib.contextmanager
def intercepting_checkpoints(reentrant: Callable[..., Any], around_other: Callable[[], Patch]) -> Iterator[None]:
    """A reentrant checkpoint becomes `reentrant(function, *args)`, and any other a plain call in a context."""

    def run_once(*args: object, **kwargs: object) -> Iterator[None]:
        with around_other():
            yield

    def apply(function: Any, _preserves_random_state: bool, *args: object) -> Any:
        return reentrant(function, *args)

    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else ""
    with (
        mock.patch.object(torch.utils.checkpoint, name, run_once),
        mock.patch.object(torch.utils.checkpoint.CheckpointFunction, "apply", apply),
    ):
        yield


TENSOR_ASSERTIONS = ("_assert", "_assert_async")


def intercepting_tensor_checks(check_all: Callable[[Any, Any], bool]) -> Patch:
    """`check_all(condition, message)` says whether it has taken the place of `torch._check_tensor_all` and its like."""
    original: Any = torch._check_tensor_all_with

    def check(error_type: type, cond: Any, message: Any = None) -> None:
        if not check_all(cond, message):
            original(error_type, cond, message)

    return mock.patch.object(torch, "_check_tensor_all_with", check)


def without_distribution_checks() -> Patch:
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


# transformers

# What follows a weight's name in that of its blocks' scales, in checkpoints that are published in FP8.
FP8_SCALES_SUFFIX = "_scale_inv"
# Keys of a configuration's dictionary.
COMMIT_HASH_KEY, NAME_OR_PATH_KEY, LOAD_IN_4BIT_KEY = "_commit_hash", "_name_or_path", "_load_in_4bit"
# For `cached_file`.
NONE_IF_MISSING: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}
attention_implementation: Callable[[Any], str] = operator.attrgetter("_attn_implementation")
modules_kept_in_fp32: Callable[[Any], Any] = operator.attrgetter("_keep_in_fp32_modules")
TRAINING_LOOPS = ("_inner_training_loop", "_run_epoch")
DEEPSTACK_METHOD = "_deepstack_process"


def listing_models_once(utilities: Any) -> Patch:
    """`transformers` has read the source of all its models for their names, and `transformers.models` would again."""
    scan = getattr(utilities, "create_import_structure_from_path", None)
    if scan is None:
        return contextlib.nullcontext()
    models = Path(utilities.__file__).parents[1] / "models"
    again = str(models / "__init__.py")
    return replacing(utilities, {scan.__name__: lambda path: scan(models if path == again else path)})


def replacing_vmap_of_masks(utilities: Any, replace: Callable[[Any], Any]) -> Patch:
    """`replace(mask_function)` gives a function of the four vectors of indices, or None to keep `vmap`."""
    if not {"_vmap_expansion_sdpa", "TransformGetItemToIndex"} <= vars(utilities).keys():
        return contextlib.nullcontext()
    vectorize, indexing = utilities._vmap_expansion_sdpa, utilities.TransformGetItemToIndex

    def with_vmap(function: Any, *indices: torch.Tensor) -> Any:
        with indexing():
            return vectorize(function)(*indices)

    return mock.patch.multiple(
        utilities,
        _vmap_expansion_sdpa=lambda function: replace(function) or functools.partial(with_vmap, function),
        TransformGetItemToIndex=contextlib.nullcontext,
    )


def apply_gate(experts: Any, projected: torch.Tensor) -> Any:
    return experts._apply_gate(projected)


def apply_post_expert_norm(experts: Any, outputs: torch.Tensor, owners: torch.Tensor) -> Any:
    return experts._apply_post_expert_norm(outputs, owners)


def compile_chat_template(source: str) -> Any:
    """A Jinja template in transformers' sandbox, with its filters and tags. They are cached."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def drop_weight_conversions(model: Any, is_dropped: Callable[[Any], bool]) -> None:
    """`save_pretrained` would undo them."""
    conversions = getattr(model, "_weight_conversions", None) or []
    model._weight_conversions = [conversion for conversion in conversions if not is_dropped(conversion)]


def allow_missing_tensors(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), pattern}


class LoadingHooks:
    """What an `HfQuantizer` does to a model before and after its weights are read."""

    def before_loading(self, model: Any) -> None:
        raise NotImplementedError

    def after_loading(self, model: Any) -> None:
        raise NotImplementedError

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.before_loading(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.after_loading(model)


# TRL and Lightning

# What TRL's losses log into, and the methods that they are made of.
TRL_COUNTERS = ("_metrics", "_total_train_tokens", "_entropy_window_stats")
TRL_LOSS_METHODS = ("_compute_loss", "_get_per_token_logps_and_entropies")


def has_trl_head() -> bool:
    return {"_ChunkedLogProbFunction", "_use_triton"} <= vars(sys.modules["trl.trainer.utils"]).keys()


def with_trl_head(head: type) -> Patch:
    """Without Triton, TRL does not select the labelled tokens, which would give a shape that depends on values."""
    return replacing(
        sys.modules["trl.trainer.utils"], {"_ChunkedLogProbFunction": head, "_use_triton": lambda _: False}
    )


def lightning_skips_backward(trainer: Any) -> bool:
    return bool(trainer.fit_loop._skip_backward)


def lightning_start_method(strategy: Any) -> str:
    return str(getattr(strategy, "_start_method", "popen"))


# PEFT


def parameter_adapter_activation() -> Callable[[Any, list[str]], Patch]:
    from peft.tuners.lora.layer import ParamWrapper

    activate: Callable[[Any, list[str]], Patch] = ParamWrapper._activate_lora
    return activate


def activating_parameter_adapters(activate: Callable[[Any, list[str]], Patch]) -> Patch:
    """Replaces the context in which a `ParamWrapper` runs its module, given its active adapters."""
    if (layers := sys.modules.get("peft.tuners.lora.layer")) is None:
        return contextlib.nullcontext()
    return mock.patch.object(layers.ParamWrapper, "_activate_lora", activate)


def peft_adapts(model: Any, layer_name: str) -> bool:
    """PEFT refuses some layers of Mamba models, whose fused kernels would pass over an adapter."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, layer_name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def choose_attention(config: Any, name: str) -> None:
    """`set_attn_implementation` would take a name with "flash" in it for a package to load."""
    config._attn_implementation = name
