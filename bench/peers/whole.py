"""Peers whose whole loss is one `torch.compile` region."""

import torch

from peers import attention
from peers.base import CompileOptions, Peer, Preparation, Tuned
from workloads.base import Workload
from workloads.classifiers import Bert, Mlp, ResNet18
from workloads.decoders import Decoder


def _compiled(workload: Workload, options: CompileOptions) -> Tuned:
    model, loss_fn, batch, _ = workload

    def loss() -> torch.Tensor:
        return loss_fn(model, batch)

    return Tuned(model, {"eager": loss, "compile": torch.compile(loss, **options)})


def _mlp(description: Mlp, options: CompileOptions) -> Tuned:
    return _compiled(description.build(), options)


def _resnet18(description: ResNet18, options: CompileOptions) -> Tuned:
    """Channels-last from the input on, with the convolutions that cuDNN times as fastest."""
    workload = description.build()
    images, labels = workload.batch
    if images.is_cuda:
        torch.backends.cudnn.benchmark = True
    workload.model.to(memory_format=torch.channels_last)
    return _compiled(workload._replace(batch=(images.contiguous(memory_format=torch.channels_last), labels)), options)


def _bert(description: Bert, options: CompileOptions) -> Tuned:
    workload = description.build()
    workload.model.set_attn_implementation(attention.register(attention.unmasked))
    return _compiled(workload, options)


def _decoder(description: Decoder, options: CompileOptions) -> Tuned:
    return _compiled(description.build(attention.register(attention.unmasked)), options)


MLP, RESNET18, BERT, DECODER = (Peer(tune, Preparation.FIRST_STEP) for tune in (_mlp, _resnet18, _bert, _decoder))
