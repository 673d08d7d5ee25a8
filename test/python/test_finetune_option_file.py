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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lorra: false", "lorra is no option"),
        ("lora: 0", "--lora: must be a whole number above 0"),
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
