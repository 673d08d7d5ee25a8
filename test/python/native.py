"""Runs the native commands, and the libraries that they generate."""

import ctypes
import os
import subprocess
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import quipc
from quipc._engine.cuda import nvrtc_flags

PROGRAMS = Path(__file__).parent / "native_programs"
BUILD = (Path(quipc.__file__).parent / "_native").resolve()
QUIPC = BUILD / "bin/quipc"
CHECKPOINT_FILES = ("quipc-checkpoint.json", "weights.safetensors", "optimizer.safetensors", "extra.json")


def attempt(*command, **options):
    options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 600, **options}
    return subprocess.run(list(map(str, command)), check=False, **options)


def run(*command, **options):
    process = attempt(*command, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def refusal(*command, **options):
    process = attempt(*command, **options)
    assert process.returncode == 1, process
    assert "error: " in process.stderr
    return process.stderr


def target_flags(device):
    if device == "cpu":
        return ["--target=cpu"]
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 0)
    return [f"--gpu={os.environ.get('QUIPC_GPU', f'sm_{major}{minor}')}", *nvrtc_flags()]


def compile_archive(archive, output, *flags, device="cpu", tool=QUIPC):
    run(tool, "compile", archive, "-o", output, *target_flags(device), *flags)
    return output


def rewrite(archive, path, change):
    """Copies an archive, with each file's data passed through `change(name, data)`."""
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


def link_program(source, output, libraries, *flags):
    """`libraries` maps the name of each generated library to its folder."""
    flags = list(flags)
    for name, folder in libraries.items():
        flags += [f"-I{folder}", f"-L{folder}", f"-l{name}", f"-Wl,-rpath,{folder}"]
    compiler = ["c++", "-std=c++20"] if source.suffix == ".cpp" else ["cc", "-std=c99", "-pedantic"]
    run(*compiler, "-Wall", "-Werror", source, "-o", output, *flags)
    return output


def losses_in(output):
    return [float(line.split()[3]) for line in output.splitlines() if " loss " in line and line.startswith("step")]


def checkpoint_bytes(folder):
    return {name: (Path(folder) / name).read_bytes() for name in CHECKPOINT_FILES}


class Tagger(nn.Module):
    """Has each kind of state: frozen and trainable weights, a written buffer and dropout."""

    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(10, width).requires_grad_(False)
        self.head = nn.Linear(width, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, ids):
        hidden = self.embed(ids)
        if self.training:
            self.total += hidden.mean()
        return self.head(F.dropout(hidden, 0.25, self.training))


def tagger_loss(model, batch):
    return F.cross_entropy(model(batch["ids"]), batch["labels"])


def tagger_batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return {name: torch.randint(end, (count, 4), generator=generator) for name, end in (("ids", 10), ("labels", 3))}


def pick(batches, index):
    return {name: tensor[index % len(tensor)] for name, tensor in batches.items()}


def export_tagger(folder, width=8):
    """Writes tagger.pt2 and batches.safetensors, and returns the model."""
    torch.manual_seed(0)
    model = Tagger(width)
    quipc.export(model, tagger_loss, pick(tagger_batches(), 0), folder / "tagger.pt2", precision="fp32")
    safetensors.torch.save_file(tagger_batches(), folder / "batches.safetensors")
    return model


class NativeError(Exception):
    pass


class _Metrics(ctypes.Structure):
    _fields_ = (("loss", ctypes.c_double), ("grad_norm", ctypes.c_double), ("skipped", ctypes.c_int))


class GeneratedTrainer:
    """Calls a generated library as a C program would."""

    def __init__(self, folder, name="tagger", weights=None):
        self._name, self._handle = name, ctypes.c_void_p()
        self.library = ctypes.CDLL(str(folder / f"lib{name}.so"))
        self._check(self._function("create")(weights and bytes(weights), None, ctypes.byref(self._handle)))

    def __del__(self):
        self._function("destroy")(self._handle)

    def _function(self, name):
        return getattr(self.library, f"{self._name}_{name}")

    def _check(self, status):
        if status:
            self._function("last_error").restype = ctypes.c_char_p
            raise NativeError(self._function("last_error")().decode(errors="replace"))

    def call(self, name, *arguments):
        self._check(self._function(name)(self._handle, *arguments))

    def run(self, batch, program="step"):
        """The batch's tensors are in the order of the header's fields."""
        fields = (ctypes.c_void_p * (len(batch) + 2))(*(tensor.data_ptr() for tensor in batch.values()))
        metrics = _Metrics()
        self.call(program, fields, ctypes.byref(metrics))
        return metrics.loss

    def set_lr(self, lr):
        self.call("set_hyperparameter", ctypes.c_size_t(0), 0, ctypes.c_double(lr))

    def save(self, folder, extra=None):
        self.call("save_checkpoint", bytes(folder), extra)
        return checkpoint_bytes(folder)

    def load(self, folder):
        self.call("load_checkpoint", bytes(folder))

    def read_extra(self, folder):
        text = ctypes.c_char_p()
        self._check(self.library.quipc_checkpoint_extra(bytes(folder), ctypes.byref(text)))
        return text.value
