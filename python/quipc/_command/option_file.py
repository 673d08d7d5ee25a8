"""Reads the command's options from a YAML file, as if they had been typed.

Values stay the text that the file has. YAML's own types would make 1.1 of the folder 1.10, and 8 of the seed 010.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# These take several words, where any other list has commas.
_REPEATED = ("--data", "--validation-data", "--new-tokens")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULL = "tag:yaml.org,2002:null"


def _text(node: Any) -> str:
    if node.id != "scalar":
        raise ValueError(f"line {node.start_mark.line + 1} has a {node.id} where one value belongs")
    return "" if node.tag == _NULL else str(node.value)


def _items(node: Any) -> list[str]:
    if node.id == "mapping":
        return [f"{_text(key)}={_text(value)}" for key, value in node.value]
    return list(map(_text, node.value if node.id == "sequence" else [node]))


def _positive(flag: str) -> str:
    return flag.replace("--no-", "--")


def _words(flag: str, node: Any, takes_value: Mapping[str, bool]) -> list[str]:
    opposite = _positive(flag) if flag != _positive(flag) else f"--no-{flag[2:]}"
    is_switch = takes_value.get(flag, takes_value.get(opposite)) is False
    if flag == "--config" or not (is_switch or flag in takes_value):
        raise ValueError(f"{flag[2:]} is no option")
    if node.tag == _NULL:
        return []
    if not is_switch:
        items = _items(node)
        return [f"{flag}={item}" for item in (items if flag in _REPEATED or not items else [",".join(items)])]
    if (is_on := _TRUTHS.get(_text(node).lower())) is None:
        raise ValueError(f"{flag[2:]} must be true or false, not {node.value!r}")
    return [wanted] if (wanted := flag if is_on else opposite) in takes_value else []


def _by_flag(document: Any) -> dict[str, Any]:
    if document is None or document.id != "mapping":
        raise ValueError("it must hold a mapping of options, such as `lora: 16`")
    nodes: dict[str, Any] = {}
    for key, node in document.value:
        flag = f"--{_text(key).replace('_', '-')}"
        if _positive(flag) in map(_positive, nodes):
            raise ValueError(f"line {key.start_mark.line + 1} sets {key.value} again")
        nodes[flag] = node
    return nodes


def read_option_file(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> tuple[str | None, list[str]]:
    """The model that --config names, and its options but those that the `arguments` have too. Raises ValueError."""
    finder = argparse.ArgumentParser("quipc finetune", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    if (path := finder.parse_known_args(arguments)[0].config) is None:
        return None, []
    import yaml

    typed = {_positive(word.partition("=")[0]) for word in arguments}
    try:
        nodes = _by_flag(yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader))
        model = _text(nodes.pop("--model")) if "--model" in nodes else ""
        wanted = {flag: node for flag, node in nodes.items() if _positive(flag) not in typed}
        words = [word for flag, node in wanted.items() for word in _words(flag, node, takes_value)]
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error
    return model or None, words
