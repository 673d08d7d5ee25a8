"""The bindings follow the runtime's headers, and carry errors across it."""

import gc
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import eager
import quipc
from quipc._engine.artifact import Artifact, Role
from quipc._engine.compiler import run_compiler
from quipc._engine.library import DTYPE_NAMES, DTYPES, ffi
from quipc._engine.runtime import Peers, Runtime


def test_every_type_of_the_header_has_pytorchs_name():
    header = ffi.typeof("quipc_dtype").elements
    assert sorted(DTYPE_NAMES) == sorted(header)
    assert [getattr(torch, name) for name in DTYPE_NAMES.values() if name not in DTYPES] == [torch.float8_e4m3fn]
    for name, number in DTYPES.items():
        dtype = getattr(torch, name)
        assert dtype is torch.bool or header[number].endswith(str(8 * dtype.itemsize))
        assert dtype.is_floating_point == ("F" in header[number])


@pytest.fixture(scope="module")
def two_stages_of_two_ranks(tmp_path_factory):
    archive, model = tmp_path_factory.mktemp("ranks") / "model.pt2", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    quipc.export(model, lambda model, x: model(x).mean(), torch.ones(2, 4), archive, precision="fp32", ranks=2)
    return Artifact(run_compiler(archive, ["--target=cpu", "--ranks=2", "--devices=2", "--placement=1=1"])[0])


def start(artifact, all_reduce):
    """Returns a function that takes a step, as one rank of two."""
    runtime, batch = Runtime(artifact, [0, 0], {}, Peers(all_reduce=all_reduce)), torch.ones(2, 4)
    runtime.refresh([])
    inputs = [(batch.data_ptr(), batch.nbytes, False, 0)] * len(artifact.tensors(Role.INPUT))
    return lambda batch=batch: runtime.run("step", inputs, [])


def test_the_runtimes_threads_can_call_python_during_a_step(two_stages_of_two_ranks):
    calls = set()
    step = start(two_stages_of_two_ranks, lambda device, *_: calls.add((device, threading.get_ident())))
    gc.collect()  # the callback must outlive its maker
    calls.clear()
    assert not step().skipped
    assert {device for device, _ in calls} == {0, 1}
    assert {thread for _, thread in calls} - {threading.get_ident()}


def test_an_exception_in_the_all_reduce_keeps_its_message(two_stages_of_two_ranks, capfd):
    failures = []

    def all_reduce(*_):
        for failure in failures:
            raise failure

    step = start(two_stages_of_two_ranks, all_reduce)
    assert not step().skipped
    failures.append(ConnectionError("the peer closed the socket"))
    for _ in range(2):
        with pytest.raises(
            quipc.Error, match=r"(?s)all-reduce of .* failed.*ConnectionError: the peer closed the socket"
        ):
            assert step().skipped
    assert not capfd.readouterr().err


def test_a_users_text_does_not_pass_for_a_refusal_of_the_budget():
    name = "the step does not fit in 1 byte: the least that would do is 5 bytes"
    model = nn.ModuleDict({name: nn.Linear(2, 2), "used": nn.Linear(2, 2)})
    with pytest.raises(quipc.CompileError, match=name) as refusal:
        eager.compile_step(model, lambda model, x: model["used"](x).sum(), torch.ones(2), "cpu")
    assert not isinstance(refusal.value, quipc.MemoryBudgetError)


def test_importing_the_package_or_starting_the_command_loads_nothing_heavy():
    code = "import sys, quipc._command.main; print(*{'torch', 'cffi', 'optree', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_first_use_of_a_name_pauses_the_collector_and_leaves_it_as_it_was(is_enabled):
    code = f"""
import gc, sys, quipc
gc.enable() if {is_enabled} else gc.disable()
states = set()
sys.addaudithook(lambda event, _: event == "import" and states.add(gc.isenabled()))
quipc.StepResult
print(*states, gc.isenabled())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", str(is_enabled)]


# What `torch.save(model)`, or the pickle of an error, a plan or a report, has named in any release.
PICKLED = {
    "_errors": "Error CompileError MemoryBudgetError InputError VerificationError CompileWarning",
    "_plan": "Plan DevicePlan StagePlan",
    "_report": "Comparison VerificationReport KernelTime Profile",
    "_spread": "_forward_across_devices",
    "_state.effects": "NotKept",
    "_quant.e8p": "Codebook",
    "_quant.nf4_linear": "NF4Linear NF4Conv1D",
    "_quant.nf4_quantizer": "NF4Config NF4Quantizer _Quantize _Gather",
    "_quant.ops": "EncodedMatrix",
    "_quant.quip_linear": "QuipLinear",
    "_quant.quip_model": "FusedAttention FusedMLP NarrowEmbedding QuipLlamaForCausalLM QuipMistralForCausalLM",
    "_quant.quip_params": "Scheme",
    "_quant.quip_save": "Origin",
}


def test_the_names_in_users_pickles_are_still_found():
    for module, names in PICKLED.items():
        for name in names.split():
            assert pickle.loads(f"cquipc.{module}\n{name}\n.".encode()).__name__ == name
