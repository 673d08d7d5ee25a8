"""RoPE that picks its frequencies at run time, or that multiplies complex numbers."""

import pytest
import torch
from torch import nn

import eager
import families
import quipc
import tiny_models as tiny

LIMIT = 16


def assert_right(trainer, model, loss_fn, batch):
    eager.assert_close(trainer.gradients(batch), eager.gradients(eager.twin(model, "cpu"), loss_fn, batch)[1])


def test_longrope_follows_each_batchs_largest_position(device):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    model, loss_fn, _ = families.decoder(
        "phi3",
        **families.SIZES,
        max_position_embeddings=4 * LIMIT,
        original_max_position_embeddings=LIMIT,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
    )()

    def ending_at(last):
        return tiny.tokens(2, 8) | {"position_ids": torch.arange(last - 7, last + 1).repeat(2, 1)}

    trainer = eager.compile_step(model, loss_fn, ending_at(7), device)
    for last in (LIMIT - 1, LIMIT, 7):
        assert_right(trainer, model, loss_fn, ending_at(last))
        trainer.step(ending_at(last))
        with torch.no_grad():  # which replaces the module's buffer
            loss_fn(model, eager.to_device(ending_at(2 * LIMIT - last), device))


def test_llama4_verifies(device):
    sizes = families.DECODER | {"num_hidden_layers": 2, "intermediate_size_mlp": 48, "num_local_experts": 2}
    model, loss_fn, batch = families.decoder("llama4_text", **sizes, no_rope_layers=[1, 0], attention_chunk_size=8)()
    assert_right(eager.compile_step(model, loss_fn, batch, device), model, loss_fn, batch)


def with_complex(compute):
    def loss_fn(model, batch):
        x = model(batch)
        z = torch.view_as_complex(x.unflatten(1, (3, 2)))
        return torch.view_as_real(compute(z, torch.polar(x[:, :3].exp(), x[:, 3:]), x[:, 3:])).sin().sum()

    return nn.Linear(6, 6), loss_fn, torch.randn(4, 6)


def test_complex_arithmetic_has_pytorchs_gradients(device):
    def compute(z, w, real):
        assert (torch.is_tensor(z), z.is_complex(), z.shape, len(z)) == (True, True, (4, 3), 4)
        mixed = (real - z * w.conj()) * (2 - 1j) + torch.mul(real, w)[:1] - 3 + real.sum(0) * -z
        joined = torch.cat([mixed, torch.complex(z.imag, torch.real(w))]).transpose(0, 1).to(z.dtype)
        return joined.reshape(-1, 2).chunk(2, 1)[1].sum(1, keepdim=True) + (1j - z.flatten()[None, 2:5])

    model, loss_fn, batch = with_complex(compute)
    assert_right(eager.compile_step(model, loss_fn, batch, device), model, loss_fn, batch)


def scale_in_place(z, w, real):
    w *= z
    return w


def scale_a_view(z, w, real):
    torch.view_as_real(w).mul_(2)
    return w


STORED = torch.tensor(1j)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda z, w, real: z.exp(), "exp of a complex tensor"),
        (lambda z, w, real: torch.cat([z, real]), "cat of a complex tensor with a real one"),
        (lambda z, w, real: real / z, "div.* of a complex tensor"),
        (lambda z, w, real: z * (z == w), "eq of a complex tensor"),
        (lambda z, w, real: z * STORED, "a stored complex tensor"),
        (scale_in_place, "mul_? of a complex tensor"),
        (scale_a_view, "writing to a real view"),
    ],
)
def test_other_uses_of_complex_numbers_are_refused(compute, message):
    with pytest.raises(quipc.CompileError, match=message):
        eager.compile_step(*with_complex(compute), "cpu")


def test_a_loss_may_ask_how_types_combine(device):
    def loss_fn(model, batch):
        wide = torch.promote_types(batch.dtype, model.weight.dtype)
        assert torch.can_cast(torch.result_type(batch, 2.0), wide)
        return model(batch.to(wide)).square().mean()

    model, batch = nn.Linear(4, 4), torch.randint(5, (3, 4))
    assert_right(eager.compile_step(model, loss_fn, batch, device), model, loss_fn, batch)
