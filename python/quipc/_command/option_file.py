"""Reads the command's options from a YAML file, as if they had been typed."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

# These take several words, where any other list has commas.
_REPEATED = ("--data", "--validation-data", "--new-tokens")


def _words(flag: str, value: Any, known: Collection[str]) -> list[str]:
    negated = f"--no-{flag[2:]}"
    if flag == "--config" or (flag not in known and negated not in known):
        raise ValueError(f"{flag[2:]} is no option")
    if isinstance(value, bool):
        return [wanted] if (wanted := flag if value else negated) in known else []
    if isinstance(value, dict):
        value = [f"{key}={'' if item is None else item}" for key, item in value.items()]
    items = [] if value is None else [str(item) for item in (value if isinstance(value, list) else [value])]
    return [f"{flag}={item}" for item in (items if flag in _REPEATED or not items else [",".join(items)])]


def read_option_file(arguments: Sequence[str], known: Collection[str]) -> tuple[str | None, list[str]]:
    """The model that --config names, and its options but those that the `arguments` have too. Raises ValueError."""
    finder = argparse.ArgumentParser("quipc finetune", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    if (path := finder.parse_known_args(arguments)[0].config) is None:
        return None, []
    import yaml

    typed = {word.partition("=")[0].replace("--no-", "--") for word in arguments}
    try:
        options = yaml.safe_load(path.expanduser().read_bytes())
        if not isinstance(options, dict):
            raise ValueError("it must hold a mapping of options, such as `lora: 16`")
        model = options.pop("model", None)
        flags = {f"--{str(name).replace('_', '-')}": value for name, value in options.items()}
        wanted = {flag: value for flag, value in flags.items() if flag.replace("--no-", "--") not in typed}
        words = [word for flag, value in wanted.items() for word in _words(flag, value, known)]
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error
    return None if model is None else str(model), words
