"""Folders and Hub names, through the `datasets` library. The Hub is a server that the test starts."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pytest

import finetuning
import quipc
from quipc._data.sources import VALIDATION_SPLITS

datasets = pytest.importorskip("datasets")

# pandas would make nulls and numbers of these.
TRAINING = [{"prompt": "oil?", "completion": "NA"}, {"prompt": "tank?", "completion": "007"}]
HELD_OUT = [{"prompt": "wind?", "completion": "fresh"}]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def digest():
    tokenizer = finetuning.tokenizer()
    return lambda source, **options: finetuning.encode(source, tokenizer, **options)[0].digest


@pytest.fixture
def expected(tmp_path, digest):
    return [digest(finetuning.write_rows(tmp_path / "plain.jsonl", rows)) for rows in (TRAINING, HELD_OUT)]


def save_to_disk(folder, tables):
    datasets.DatasetDict(tables).save_to_disk(folder)


def save_files(method, pattern):
    def save(folder, tables):
        for split, table in tables.items():
            (path := folder / pattern.format(split)).parent.mkdir(parents=True, exist_ok=True)
            getattr(table, method)(path)

    return save


SAVERS = {
    "save_to_disk": save_to_disk,
    "json": save_files("to_json", "{}.jsonl"),
    "csv": save_files("to_csv", "{}/part.csv"),
    "parquet": save_files("to_parquet", "data/{}-00000-of-00001.parquet"),
}


def tables():
    return {"train": datasets.Dataset.from_list(TRAINING), "test": datasets.Dataset.from_list(HELD_OUT)}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_folder_gives_the_split_that_is_asked_for(tmp_path, digest, expected, saver):
    SAVERS[saver](folder := tmp_path / "log", tables())
    assert [digest(folder), digest(folder, splits=VALIDATION_SPLITS)] == expected
    assert digest(f"{folder}:test") == expected[1]
    with pytest.raises(quipc.InputError, match="no split dev, but train, test"):
        digest(f"{folder}:dev")


def test_one_saved_table_and_its_arrow_file(tmp_path, digest, expected):
    tables()["train"].save_to_disk(tmp_path / "log")
    assert digest(tmp_path / "log") == digest(next(tmp_path.glob("log/*.arrow"))) == expected[0]


def test_messages_that_datasets_keeps_as_json(tmp_path, digest):
    rows = [{"messages": [finetuning.say("user", "oil?"), finetuning.say("assistant", "sixty", name=None)]}]
    table = datasets.Dataset.from_list(rows, datasets.Features({"messages": datasets.List(datasets.Json())}))
    table.save_to_disk(tmp_path / "log")
    table.to_parquet(tmp_path / "log.parquet")
    plain = digest(finetuning.write_rows(tmp_path / "a.jsonl", rows))
    assert digest(tmp_path / "log") == digest(tmp_path / "log.parquet") == plain


def test_a_folder_of_shards_names_a_bad_line_and_the_files_that_it_passes_over(tmp_path, digest, expected):
    from quipc._data.sources import find_source

    (folder := tmp_path / "log").mkdir()
    for index, row in enumerate(TRAINING):
        finetuning.write_rows(folder / f"{index}.jsonl", [row])
    (folder / "notes.txt").write_text("mine")
    assert digest(folder) == expected[0]
    assert find_source(str(folder), ["train"]).description == "2 files of the split train, without notes.txt"
    finetuning.write_rows(folder / "2.jsonl", [*TRAINING, {"prompt": "a"}])
    with pytest.raises(quipc.InputError, match=r"2\.jsonl, line 3"):
        digest(folder)


@pytest.mark.parametrize("name", ["./log", "/no/log", "log.xlsx", "here/log", "a/b/c", "~/no-such-log"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, digest, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset_builder", None)
    with pytest.raises(quipc.InputError, match="no such file or folder"):
        digest(name)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folder `self.server.folder` as the data set keeper/log."""

    COMMIT = "a" * 40

    def answer(self):
        folder, path = self.server.folder, urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        entries = {
            name: {
                "type": "file" if file.is_file() else "directory",
                "path": name,
                "oid": name,
                "size": file.stat().st_size,
            }
            for file in sorted(folder.rglob("*"))
            if (name := str(file.relative_to(folder)))
        }
        kind, _, name = [*path.partition("keeper/log/")[2].split("/", 2), "", ""][:3]
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if "keeper/log" not in path:
            return 404, "RepoNotFound"
        if kind == "resolve":
            return (200, (folder / name).read_bytes()) if name in entries else (404, "EntryNotFound")
        if kind == "paths-info":
            return 200, [entries[name] for name in form["paths"] if name in entries]
        if kind == "tree":
            is_deep = "recursive=true" in self.path.lower()
            below = [e for n, e in entries.items() if n.startswith(f"{name}/" if name else "")]
            found = [e for e in below if is_deep or os.path.dirname(e["path"]) == name]  # noqa: PTH120
            return (200, found) if found else (404, "EntryNotFound")
        return 200, {"id": "keeper/log", "sha": self.COMMIT, "siblings": [{"rfilename": name} for name in entries]}

    def do_GET(self):
        status, value = self.answer()
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": self.COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, text in (headers | ({"X-Error-Code": value} if status == 404 else {})).items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


READ_NAMES = """
import sys, datasets, quipc
from quipc._data.fields import Columns
from quipc._data.sources import find_source
datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host
for name in sys.argv[1:]:
    try:
        print([row.fields for row in find_source(name, ["train"]).rows(Columns())])
    except quipc.InputError as error:
        print(str(error).splitlines()[0])
"""
CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: data/train-*}, {split: test, path: data/test-*}]
- config_name: storms
  data_files: [{split: train_sft, path: data/test-*}]
---
"""


def test_a_hub_name_with_its_subset_and_split(tmp_path):
    SAVERS["parquet"](folder := tmp_path / "repository", tables())
    (folder / "README.md").write_text(CARD)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        names = ["keeper/log", "keeper/log:test", "keeper/log:storms:", "keeper/none"]
        done = subprocess.run(
            [sys.executable, "-c", READ_NAMES, *names], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    *found, missing = done.stdout.splitlines() or [done.stderr]
    assert found == [str(TRAINING), str(HELD_OUT), str(HELD_OUT)], done.stderr
    assert missing.startswith("cannot read the data set keeper/none")
