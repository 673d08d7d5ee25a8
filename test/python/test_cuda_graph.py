"""What only a GPU can show."""

import collections
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eager
import tiny_models as tiny

pytestmark = pytest.mark.cuda

SMALL_TRANSFORMER = """
import eager, tiny_models as tiny
model, batch = tiny.llama(attention_dropout=0.1), tiny.tokens(4, 72, "right")
trainer = eager.compile_step(
    model, tiny.lm_loss, batch, "cuda", eager.adamw(model), "bf16", micro_batches=2, clip_grad_norm=1.0
)
assert not any(trainer.step(batch).skipped for _ in range(2))
"""


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_step_is_one_graph_launch_and_nothing_else(place):
    model, batch = tiny.llama(), eager.to_device(tiny.tokens(4, 128), place)
    optimizer = eager.adamw(model)
    trainer = eager.compile_step(model, tiny.lm_loss, batch, "cuda", optimizer, "bf16", micro_batches=2)
    assert not trainer.step(batch).skipped
    rates = (1e-2, 0.0, 1e-3)
    with torch.profiler.profile() as profile, torch.profiler.record_function("steps"):
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            trainer.step(batch)
    on_host = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    (span,) = (event.time_range for event in on_host if event.name == "steps")
    calls = collections.Counter(
        event.name
        for event in on_host
        if event.name.startswith("cu") and span.start <= event.time_range.start <= span.end
    )
    assert calls.pop("cudaGraphLaunch") == len(rates)
    assert not [name for name in calls if re.search("Launch|alloc|Alloc|Free|Synchronize|Graph|BeginCapture", name)]
    assert ("cudaMemcpyAsync" in calls) == (place == "cpu")


def test_inputs_of_any_number_size_and_alignment_reach_their_own_step():
    """More steps are queued than the ring of errands holds, each with another batch and learning rate."""
    sizes = (1, 3, 16, 17, 4099, 2**18 - 1, 2**18, 2**18 + 1, 5, 64, 1000, 33)

    def loss_fn(model, batch):
        return model.weight.sum() * sum((n + 1) * part.double().sum() for n, part in enumerate(batch))

    def draw(offset):
        return [torch.randint(256, (size + offset,), dtype=torch.uint8, device="cuda")[offset:] for size in sizes]

    model = torch.nn.Linear(1, 1, bias=False)
    twin, optimizer = eager.twin(model, "cuda"), eager.sgd(model)
    trainer = eager.compile_step(model, loss_fn, draw(0), "cuda", optimizer)
    batches, results = [draw(step % 3 * 8 + step % 2) for step in range(100)], []
    rates = [1e-10 * (step // 2 % 5) for step in range(len(batches))]
    torch.cuda._sleep(200_000_000)
    for batch, rate in zip(batches, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        results.append(trainer.step(batch))
    for batch, rate, result in zip(batches, rates, results, strict=True):
        assert result.grad_norm == pytest.approx(loss_fn(twin, batch).item() / twin.weight.item(), rel=1e-6)
        eager.step(twin, loss_fn, batch, eager.sgd(twin, rate))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def test_a_step_is_ordered_with_the_current_stream():
    model, batch = tiny.mlp(), eager.to_device(tiny.samples(), "cuda")
    twin = eager.twin(model, "cuda")
    eager.step(twin, tiny.class_loss, batch, eager.sgd(twin))
    trainer = eager.compile_step(model, tiny.class_loss, batch, "cuda")
    late = torch.zeros_like(batch[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        trainer.step((late.copy_(batch[0]), batch[1]))
        late.zero_()
        eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def test_memcheck_is_clean_on_a_small_transformer():
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("compute-sanitizer is not installed")
    # NVIDIA's libraries probe the driver with calls that are meant to fail.
    options = ["--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no"]
    process = subprocess.run(
        [sanitizer, *options, sys.executable, "-c", SMALL_TRANSFORMER],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "ERROR SUMMARY: 0 errors" in process.stdout
