"""Quantized language models whose codes are drawn on the device, so that even a large one is built in seconds."""

import dataclasses
import tempfile
from typing import Any

import torch

from workloads.decoders import Decoder

_DEVIATION = 0.02
# With these, even codes give weights of about that deviation.
_NF4_SCALE, _MXFP4_EXPONENT = 0.038, 120


def _fill(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("_scales"):
        tensor.fill_(_MXFP4_EXPONENT)
    elif tensor.dtype == torch.uint8:
        tensor.random_(256)
    elif name.endswith("nested_absmax"):
        tensor.fill_(_NF4_SCALE / 8)
    elif name.endswith("nested_quant_map"):
        tensor.uniform_(-1, 1)
    elif name.endswith(("absmax", "nested_offset")):
        tensor.fill_(_NF4_SCALE)
    elif name.endswith("norm.weight"):
        tensor.fill_(1)
    else:
        tensor.normal_(std=_DEVIATION)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coded(Decoder):
    """With the layers that `quipc.load_model` gives a checkpoint in MXFP4, or one that it quantizes to NF4."""

    codec: str

    def base_model(self, attention: str | None = None) -> Any:
        import quipc

        config, device = self.config(), torch.get_default_device()
        if self.codec == "mxfp4":
            config.quantization_config = {"quant_method": "mxfp4"}
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            quantize = "nf4" if self.codec == "nf4" else None
            model = quipc.load_model(folder, device="meta", dtype=torch.bfloat16, quantize=quantize)
        model.to_empty(device=device)
        torch.manual_seed(self.seed)
        for name, tensor in model.state_dict().items():
            _fill(name, tensor)
        # Its frequencies are not part of the state.
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        return model.train()
