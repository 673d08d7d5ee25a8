"""Makes a fuzzer's first inputs of the project's own files. Usage: make_seeds.py FUZZER FOLDER"""

import contextlib
import inspect
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TESTS = Path(__file__).parents[2]
sys.path.insert(0, str(TESTS / "python"))

import torch  # noqa: E402

import native  # noqa: E402
import op_cases  # noqa: E402
import quipc  # noqa: E402
import tiny_models  # noqa: E402

CHECKSUM_BYTES = 8
MOST_BYTES = 60_000


def export_op_cases(folder):
    """Runs the op tests with a check that only exports each case."""

    def export_cases(_device, *groups, **_options):
        for name, function in (case for group in groups if isinstance(group, dict) for case in group.items()):
            model, used = op_cases.Case(function, torch.float64), inspect.signature(function).parameters
            batch = {key: value for key, value in op_cases.BATCH.items() if key in used or key == "mask"}
            with contextlib.suppress(quipc.Error):
                quipc.export(model, torch.nn.Module.__call__, batch, folder / f"{name}.pt2", precision="fp32")

    op_cases.check_cases = export_cases
    for path in [*TESTS.glob("python/test_ops*.py"), TESTS / "python/test_functions.py"]:
        for name, test in inspect.getmembers(__import__(path.stem), inspect.isfunction):
            if name.startswith("test_") and test.__code__.co_argcount == 1 and "check_cases" in test.__code__.co_names:
                test("cpu")


def as_tree(archive):
    """The training graph alone, without its source lines; see ArchiveMutator.h."""
    with zipfile.ZipFile(archive) as files:
        tree = {
            name.partition("/")[2]: json.loads(files.read(name))
            for name in files.namelist()
            if name.endswith(("/model.json", "/quipc.json"))
        }
    tree["extra/quipc.json"]["graphs"].pop("eval")
    module = tree["models/model.json"]["graph_module"]
    module["module_call_graph"] = []
    for node in module["graph"]["nodes"]:
        node["metadata"] = {}
    return tree


def seed_importer(work, seeds):
    export_op_cases(work)
    for archive in work.glob("*.pt2"):
        (seeds / archive.stem).write_text(json.dumps(as_tree(archive), separators=(",", ":")))
    native.export_tagger(work)
    shutil.copy(work / "tagger.pt2", seeds)
    for script in TESTS.glob("Import/*.py"):
        if "@case" in script.read_text():
            environment = {"PYTHONPATH": str(TESTS / "Import/Inputs")}
            subprocess.run([sys.executable, script, work / "lit"], env=environment, check=True, capture_output=True)
    for archive in work.glob("lit/*.pt2"):
        with contextlib.suppress(ValueError, zipfile.BadZipFile), zipfile.ZipFile(archive) as files:
            if sum(file.file_size for file in files.infolist()) < MOST_BYTES:
                tree = {name.partition("/")[2]: json.loads(files.read(name)) for name in files.namelist()}
                (seeds / f"lit_{archive.stem}").write_text(json.dumps(tree, separators=(",", ":")))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = torch.nn.Conv2d(8, 8, 1), torch.nn.Linear(16, 16)

    def forward(self, images):
        hidden = self.head(self.convolution(images))
        return torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).mean()


def seed_artifact(work, seeds):
    native.export_tagger(work)
    quipc.export(Mixed(), Mixed.__call__, torch.ones(2, 8, 16, 16), work / "mixed.pt2", precision="bf16")
    batch = tiny_models.tokens(length=4)
    quipc.export(tiny_models.bigram(), tiny_models.bigram_loss, batch, work / "bigram.pt2", precision="fp16")
    with torch.device("meta"):  # large enough for an epilogue
        wide = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 8))
        rows = torch.ones(4096, 512)
    quipc.export(wide, lambda model, x: model(x).mean(), rows, work / "wide.pt2", precision="bf16")
    for name, flags in {
        "tagger": ["--target=cpu"],
        "mixed": ["--target=cpu", "--ranks=2", "--accumulate=average"],
        "bigram": ["--target=cpu", "--devices=2"],
        "wide": ["--gpu-arch=90", "--ptx=false"],
    }.items():
        native.run(native.QUIPC, "compile", work / f"{name}.pt2", "-o", work / "seed.quip", *flags)
        (seeds / name).write_bytes((work / "seed.quip").read_bytes()[:-CHECKSUM_BYTES])
    for path in TESTS.glob("python/version_*/*.quip"):
        (seeds / f"{path.parent.name}_{path.stem}").write_bytes(path.read_bytes()[:-CHECKSUM_BYTES])


def seed_safetensors(_work, seeds):
    for path in TESTS.glob("python/version_1/**/*.safetensors"):
        shutil.copy(path, seeds)


if __name__ == "__main__":
    fuzzer, folder = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary:
        globals()[f"seed_{fuzzer}"](Path(temporary), Path(folder))
