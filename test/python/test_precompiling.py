"""Modules without bytecode are compiled ahead by a helper, and behave as if Python had compiled them."""

import importlib
import os
import sys
import tempfile
import time
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from quipc._command import precompiling

FILES = {
    "__init__": "from ahead import first\nfrom .inner.second import (\n VALUE,\n)\nif 0:\n    from . import never\n",
    "first": "import ahead.third\ndef fail():\n    raise KeyError\n",
    "inner/__init__": "",
    "inner/second": "from .. import first\nVALUE = 2\n",
    "third": "VALUE = 3\n",
    "never": "",
    "broken": "def (\n",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name, text in FILES.items():
        path = tmp_path / "ahead" / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    (tmp_path / "trigger.py").touch()
    (tmp_path / "temporary").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    yield tmp_path / "ahead"
    for name in [name for name in sys.modules if name.partition(".")[0] in ("ahead", "trigger")]:
        del sys.modules[name]


def test_the_helper_compiles_what_will_be_imported_and_leaves_nothing(package, monkeypatch):
    temporary, compiled_here = package.with_name("temporary"), []
    original = SourceFileLoader.source_to_code

    def note(loader, source, path):
        compiled_here.append(Path(path).name)
        return original(loader, source, path)

    monkeypatch.setattr(SourceFileLoader, "source_to_code", note, raising=False)
    with precompiling.compiling_ahead(["ahead.broken", "absent"]):
        assert not list(temporary.iterdir())
        importlib.import_module("trigger")
        deadline = time.monotonic() + 120
        while len(list(temporary.glob(f"*/{'?' * 16}"))) < 6:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (package / "third.py").write_text("VALUE = 4\n")
        ahead = importlib.import_module("ahead")
        assert compiled_here == ["trigger.py", "third.py"]
        assert (ahead.VALUE, ahead.third.VALUE) == (2, 4)
        with pytest.raises(KeyError) as raised:
            ahead.first.fail()
        assert traceback.extract_tb(raised.tb)[-1][:2] == (str(package / "first.py"), 3)
        with pytest.raises(SyntaxError):
            importlib.import_module("ahead.broken")
    assert not list(temporary.iterdir())
    assert not list(package.rglob("*.pyc"))
    assert SourceFileLoader.source_to_code is note


@pytest.mark.parametrize("executable", ["/bin/false", "/absent"])
def test_imports_go_on_without_the_helper(package, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with precompiling.compiling_ahead(["ahead"]):
        assert importlib.import_module("ahead").VALUE == 2
    assert not list(package.with_name("temporary").iterdir())


def test_a_dismissed_helper_cleans_up_while_imports_go_on(package):
    temporary, deadline = package.with_name("temporary"), time.monotonic() + 120
    with precompiling.compiling_ahead(["ahead"]) as dismiss:
        importlib.import_module("trigger")
        assert list(temporary.iterdir())
        dismiss()
        while list(temporary.iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert importlib.import_module("ahead").VALUE == 2
