"""`quipc finetune --config`."""

import pytest

from quipc._command.settings import parse_settings

OPTIONS = """
model: base
data: [a.jsonl, b c.jsonl]
columns: {prompt: question, label: }
out: tuned
lora: 16
lora_targets: [q_proj, v_proj]
lr: 1e-4
shuffle: false
keep-best: false
merge: true
pack: false
"""
TYPED = "--columns prompt=question,label= --out tuned --lora-targets q_proj,v_proj --lr 1e-4 --no-shuffle --merge"


def test_a_file_gives_what_the_command_line_would_and_yields_to_it(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(OPTIONS)
    typed = ["base", "--data", "a.jsonl", "b c.jsonl", "--lora=16", "--no-keep-best", *TYPED.split()]
    assert parse_settings(["--config", str(path)]) == parse_settings(typed)
    changes = ["other", "--data", "c.jsonl", "--lora=4", "--keep-best"]
    assert parse_settings([*changes, f"--config={path}"]) == parse_settings([*changes, *TYPED.split()])


def test_values_are_the_files_text(tmp_path):
    (path := tmp_path / "run.yaml").write_text(
        "model: no\ndata: 2024_01\nout: 1.10\nseed: 010\nno_keep_best: 'No'\nlr:"
    )
    typed = ["no", "--data=2024_01", "--out=1.10", "--seed=10", "--keep-best"]
    assert parse_settings([f"--config={path}"]) == parse_settings(typed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lorra: false", "lorra is no option"),
        ("lora: 0", "--lora: must be a whole number above 0"),
        ("clip_grad_norm: off", "--clip-grad-norm: must be"),
        ("validation: false", "--validation: must be"),
        ("merge: 1", "merge must be true or false, not '1'"),
        ("no_lora: true", "no-lora is no option"),
        ("lr: 1e-4\nlr: 1e-5", "line 2 sets lr again"),
        ("shuffle: true\nno-shuffle: true", "line 2 sets no-shuffle again"),
        ("lora_targets: [[q_proj]]", "line 1 has a sequence where one value belongs"),
        ("[1]", "a mapping of options"),
        ("lora: [", "cannot use"),
        ("lora: 1", "required: MODEL"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, capsys, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse_settings([f"--config={tmp_path}/run.yaml", "--data=a", "--out=b"])
    assert message in capsys.readouterr().err
