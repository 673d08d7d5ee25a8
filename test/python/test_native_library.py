"""`quipc compile --emit=lib`, its flags, and the weights that go with an artifact."""

import copy
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import eager
import native
import quipc
from native import QUIPC, GeneratedTrainer, NativeError, pick

HOSTILE = '*/ "; #error x\n\\ ??/ </script> {{name}} $(touch pwned) ${X} é %s'


class Awkward(nn.Module):
    """Has tied, transposed, 16-bit and unregistered tensors, and a hostile name."""

    def __init__(self):
        super().__init__()
        self.add_module(HOSTILE.replace("\n", " "), nn.Linear(3, 3))
        self.turned = nn.Parameter(torch.randn(4, 5)[1:, 1:4].t())
        self.tied = self.turned
        self.narrow = nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)
        self.plain = torch.randn(3)

    def forward(self, x):
        hidden = next(self.children())(x) @ self.turned + self.narrow * self.mask
        return (hidden.tanh() @ self.tied + self.plain + torch.tensor([1.0, 2.0, 3.0])).square().mean()


def awkward_loss(model, batch):
    return model(sum(tensor * (number + 1) for number, tensor in enumerate(batch.values())))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    native.export_tagger(folder)
    return folder / "tagger.pt2"


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    torch.manual_seed(0)
    model, archive = Awkward(), tmp_path_factory.mktemp("awkward") / "7 $(touch pwned);'.pt2"
    batch = {name: torch.randn(2, 3) for name in (HOSTILE, "int", "INT", "stream", "名")}
    quipc.export(model, awkward_loss, batch, archive, precision="fp32")
    return model, batch, archive


def test_hostile_names_stay_text_and_two_libraries_share_a_process(awkward, tagger, tmp_path):
    model, batch, archive = awkward
    odd_folder = tmp_path / "a b,c;$(touch pwned)"
    native.run(QUIPC, "compile", archive, "--target=cpu", "--emit=lib", "-o", odd_folder, cwd=tmp_path)
    name, moved = "model_7_touch_pwned", odd_folder.rename(tmp_path / "moved")
    header = (moved / f"{name}.h").read_text()
    assert header.isascii()
    assert re.findall(r"const float \*(\w+);", header)[1:] == ["int_data", "int_2_data", "stream_data", "input_data"]
    other = native.compile_archive(tagger, tmp_path / "other", "--emit=lib")
    for suffix in (".c", ".cpp"):
        source = (tmp_path / "both").with_suffix(suffix)
        source.write_text(
            f'#include "{name}.h"\n#include "tagger.h"\nint main(void) {{\n  {name}_trainer *a; tagger_trainer *b;\n'
            f"  return {name}_create(NULL, NULL, &a) || tagger_create(NULL, NULL, &b) || TAGGER_IDS_DIM0 != 4;\n}}\n"
        )
        native.run(native.link_program(source, tmp_path / "both", {name: moved, "tagger": other}))
    exported = native.run("nm", "--dynamic", "--defined-only", "--format=just-symbols", other / "libtagger.so").split()
    assert "tagger_step" in exported
    assert all(symbol.startswith("tagger_") for symbol in exported)

    trainer, neighbour, alone = GeneratedTrainer(moved, name), GeneratedTrainer(other), GeneratedTrainer(other)
    model, tags = copy.deepcopy(model), pick(native.tagger_batches(), 0)
    optimizer = torch.optim.AdamW(model.parameters())
    for expected in [alone.run(tags) for _ in range(3)]:
        assert trainer.run(batch) == pytest.approx(eager.step(model, awkward_loss, batch, optimizer), rel=1e-5)
        assert neighbour.run(tags) == expected
    assert trainer.run(batch, "evaluate") == pytest.approx(awkward_loss(model, batch).item(), rel=1e-5)
    trainer.save(tmp_path / "checkpoint")
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    eager.assert_close(safetensors.torch.load_file(tmp_path / "checkpoint/weights.safetensors"), trained)
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize("kind", ["cuda", "cpp", "dot"])
def test_hostile_names_stay_out_of_other_outputs(awkward, kind):
    text = native.run(QUIPC, "compile", awkward[2], f"--emit={kind}")
    outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", text) if kind == "dot" else text
    assert len(outside_strings) > 100
    assert "pwned" not in outside_strings


@pytest.mark.parametrize(
    ("flags", "make_optimizer"),
    [
        ("--optimizer=sgd --momentum=0.5", lambda p: torch.optim.SGD(p, 0.1, momentum=0.5, weight_decay=0.2)),
        ("--beta1=0.5 --beta2=0.7 --eps=0.1", lambda p: torch.optim.AdamW(p, 0.1, (0.5, 0.7), 0.1, 0.2)),
    ],
)
def test_flags_choose_what_trains_and_how(awkward, tmp_path, flags, make_optimizer):
    model, batch, archive = copy.deepcopy(awkward)
    common = "--emit=lib --name=chosen --lr=0.1 --weight-decay=0.2 --clip-grad-norm=0.5 --trainable=*.bias"
    native.compile_archive(archive, tmp_path, *common.split(), "--trainable=t[u]rned", *flags.split())
    next(model.children()).weight.requires_grad_(False)
    chosen = {name: value for name, value in model.named_parameters() if value.requires_grad}
    trainer, optimizer = GeneratedTrainer(tmp_path, "chosen"), make_optimizer(chosen.values())
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(chosen.values(), 0.5) and None)
    for _ in range(4):
        assert trainer.run(batch) == pytest.approx(eager.step(model, awkward_loss, batch, optimizer), rel=1e-5)
    trainer.save(tmp_path / "checkpoint")
    eager.assert_close(safetensors.torch.load_file(tmp_path / "checkpoint/weights.safetensors"), chosen)


def test_stages_and_buckets_have_functions_and_share_checkpoints(tmp_path):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    ids = torch.randint(10, (4, 6))
    short = {"ids": ids[:, :3].contiguous()}

    def loss_fn(model, batch):
        return model(batch["ids"]).square().mean()

    quipc.export(model, loss_fn, {"ids": ids}, tmp_path / "m.pt2", precision="fp32", micro_batches=2, buckets=[3, 6])
    one, two = (
        GeneratedTrainer(native.compile_archive(tmp_path / "m.pt2", tmp_path / name, "--emit=lib", *flags), name)
        for name, flags in {"one": ["--name=one"], "two": ["--name=two", "--devices=2"]}.items()
    )
    (suffix,) = re.findall(r"#define TWO_IDS_DIM1(\w*) 3\n", (tmp_path / "two/two.h").read_text())
    optimizer = torch.optim.AdamW(model.parameters())
    for trainer, successor in ((one, two), (two, one), (one, two)):
        for batch, program in (({"ids": ids}, "step"), (short, f"step{suffix}")):
            assert trainer.run(batch, program) == pytest.approx(eager.step(model, loss_fn, batch, optimizer), rel=1e-5)
        trainer.save(tmp_path / "checkpoint")
        successor.load(tmp_path / "checkpoint")


def test_a_gpu_library_is_made_without_a_gpu(tagger, tmp_path):
    native.compile_archive(tagger, tmp_path, "--emit=lib", "--ptx=false", device="cuda")
    assert b"-arch sm_" in (tmp_path / "libtagger.so").read_bytes()
    assert not re.search("llvm|torch|python", native.run("ldd", tmp_path / "libtagger.so"), re.IGNORECASE)


def test_null_arguments_and_bad_indices_are_errors(tagger, tmp_path):
    trainer = GeneratedTrainer(native.compile_archive(tagger, tmp_path, "--emit=lib"))
    for function, arguments, message in (
        ("step", (None, None), "input 'ids'"),
        ("save_checkpoint", (None, None), "'folder' is null"),
        ("load_checkpoint", (None,), "'folder' is null"),
    ):
        with pytest.raises(NativeError, match=message):
            trainer.call(function, *arguments)
    with pytest.raises(NativeError, match="labels"):
        trainer.run({"ids": torch.arange(4), "labels": torch.arange(4)})
    assert trainer.library.tagger_create(None, None, None) != 0
    assert trainer.library.tagger_set_seed(None, 1) != 0


def test_bad_flags_are_refused_and_nothing_is_lost(tagger, tmp_path):
    command = QUIPC, "compile", tagger, "--target=cpu"
    library = "--emit=lib", "-o", tmp_path
    (tmp_path / "tagger.h").write_text("precious")
    for flags, message in {
        ("--emit=lib",): "name the library's folder with -o",
        ("--emit=plan", "--name=x"): "--name needs --emit=lib",
        ("-o", tagger): "-o names the archive itself",
        (*library, "--name=../x"): "'../x' cannot name a library",
        (*library, "--name=quipc_runtime"): "is taken",
        library: "tagger.h' is not part of a generated library",
        (*library, "--trainable=embed.*"): "embed.* matches no parameter that requires a gradient, such as head.",
        (*library, "--trainable=[a"): "--trainable=[a: ",
        (*library, "--momentum=0.9"): "--momentum is not for --optimizer=adamw",
        (*library, "--optimizer=sgd", "--eps=1"): "--eps is not for --optimizer=sgd",
        (*library, "--optimizer=lion"): "--optimizer must be one of sgd, adam, adamw",
        (*library, "--beta2=1"): "--beta2 must be at least 0, and below 1",
        (*library, "--lr=nan"): "--lr must be at least 0, and finite",
        ("--emit=lib", "-o", tmp_path / "tagger.h"): "Not a directory",
    }.items():
        assert message in native.refusal(*command, *flags)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_damaged_weights_leave_the_last_output(tagger, tmp_path):
    def with_type(data):
        config = json.loads(data)
        for payload in config["config"].values():
            payload["tensor_meta"]["dtype"] = 4
        return json.dumps(config)

    (tmp_path / "out").mkdir()
    artifact = native.compile_archive(tagger, tmp_path / "out/model.quip")
    kept = {path: path.read_bytes() for path in artifact.parent.iterdir()}
    assert len(kept) == 2
    for message, change in {
        "reaches beyond the end": lambda name, data: data[:-1] if "/weight_" in name else data,
        r"stores '.*' as I32\[.*but its graph reads F32": lambda name, d: with_type(d) if "weights_c" in name else d,
    }.items():
        damaged = native.rewrite(tagger, tmp_path / "damaged.pt2", change)
        assert re.search(message, native.refusal(QUIPC, "compile", damaged, "--target=cpu", "-o", artifact))
        assert {path: path.read_bytes() for path in artifact.parent.iterdir()} == kept


def test_a_model_without_weights_gives_a_library_that_asks_for_them(tagger, tmp_path):
    with torch.device("meta"):
        model = native.Tagger()
    quipc.export(model, native.tagger_loss, pick(native.tagger_batches(), 0), tmp_path / "bare.pt2", precision="fp32")
    process = native.attempt(QUIPC, "compile", tmp_path / "bare.pt2", "--target=cpu", "--emit=lib", "-o", tmp_path)
    assert (process.returncode, "has no weights" in process.stderr) == (0, True)
    with pytest.raises(NativeError, match=r"bare_weights\.safetensors': No such file"):
        GeneratedTrainer(tmp_path, "bare")
    native.compile_archive(tagger, tmp_path / "full.quip")
    assert GeneratedTrainer(tmp_path, "bare", tmp_path / "full.quip.safetensors").run(pick(native.tagger_batches(), 0))


def test_compilers_share_a_cache_that_is_being_damaged(tagger, tmp_path):
    cache = tmp_path / "cache"

    def compile_once(number):
        for entry in cache.glob("?" * 64) if number % 2 else ():
            with entry.open("r+b") as file:
                file.seek(100)
                file.write(b"damage")
        command = QUIPC, "compile", tagger, "--target=cpu", "-o", tmp_path / f"{number}.quip"
        native.run(*command, env=os.environ | {"QUIPC_CACHE_DIR": str(cache)})
        return (tmp_path / f"{number}.quip").read_bytes()

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(compile_once, range(6)))) == 1
    assert {len(entry.name) for entry in cache.iterdir()} == {64}
