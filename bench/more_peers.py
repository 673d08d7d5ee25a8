"""Runs the peers' script with the classifiers added: more_peers.py SCRIPT WORKLOAD... [--json FILE]."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from classifiers import Batch, bert_base, class_loss, resnet18


def _as_peer(model: nn.Module, batch: Batch) -> tuple[Any, ...]:
    def loss() -> torch.Tensor:
        return class_loss(model, batch)

    return model, loss, lambda mode: torch.compile(loss, mode=mode)


def resnet18_peer() -> tuple[Any, ...]:
    """Channels-last from the input on, with the convolutions that cuDNN times as fastest."""
    torch.backends.cudnn.benchmark = True
    model, (images, labels) = resnet18()
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return _as_peer(model, (images.contiguous(memory_format=torch.channels_last), labels))


def _unmasked_attention(
    _module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """While it is traced, transformers would build a mask even for a batch without padding."""
    mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=options["dropout"], scale=options["scaling"])
    return mixed.transpose(1, 2).contiguous(), None


def bert_base_peer() -> tuple[Any, ...]:
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", _unmasked_attention)
    return _as_peer(*bert_base(attn_implementation="unmasked"))


def _load(script: Path) -> Any:
    sys.path.append(str(script.parent))
    peers = importlib.import_module(script.stem)
    peers.WORKLOADS.update({"resnet18": resnet18_peer, "bert-base": bert_base_peer})
    return peers


def _work(script: Path, *arguments: Any) -> None:
    """Each workload has a new process, which must add the classifiers again."""
    _load(script).worker(*arguments)


if __name__ == "__main__":
    path = Path(sys.argv.pop(1)).resolve()
    module = _load(path)
    module.worker = functools.partial(_work, path)
    module.main()
