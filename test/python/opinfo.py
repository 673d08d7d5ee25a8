"""Runs PyTorch's own OpInfo samples in float32, forward and backward, and counts passed, refused and wrong.

Samples that draw random numbers or leave memory uninitialized have nothing to compare, and are left out.
"""

import argparse
import collections
import copy
import multiprocessing
import operator
import random
import re
import sys
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

import quipc
from eager import compile_step

# Many samples share a compilation, since each takes seconds.
SAMPLES_PER_STEP = 100
RELATIVE, ABSOLUTE = 1e-4, 1e-5
LARGEST_SAMPLE = 100_000


class Verdict(NamedTuple):
    op: str
    sample: int
    outcome: str
    reason: str = ""


def all_ops(device):
    from torch.testing._internal import common_methods_invocations as database

    # Its seeding would be refused, and is needed only by samples that are left out.
    mock.patch.object(database, "wrapper_set_seed", operator.call).start()
    return {
        op.full_name: op for op in database.op_db if op.supports_dtype(torch.float32, device) and "empty" not in op.name
    }


def _call(op, args, kwargs):
    return op(*args, **kwargs)


def _draw_probe(result):
    """Exact in the result's type, since quipc may skip the rounding of a gradient that is widened again."""
    return torch.randn_like(result, dtype=result.dtype if result.is_floating_point() else torch.float32).float()


class Sample(nn.Module):
    """The loss is the sum of every result times a trainable probe, whose gradient is then that result."""

    def __init__(self, op, number, sample):
        super().__init__()
        self.op, self.number = op, number
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = nn.ParameterDict()
        for place, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.tensors[str(place)] = nn.Parameter(leaf.detach().contiguous().clone(), leaf.requires_grad)
                self.leaves[place] = None
        self.constants = nn.Module()
        for place in [place for place, tensor in self.tensors.items() if not tensor.requires_grad]:
            self.constants.register_buffer(place, self.tensors.pop(place).data)
        # A file name of its own tells which sample a refusal is about.
        self.label = f"<{op.full_name} {number}>"
        self.call = types.FunctionType(_call.__code__.replace(co_filename=self.label), globals())
        self.probes = nn.ParameterList(map(_draw_probe, self.twin().results()))

    def twin(self):
        return copy.deepcopy(self, {id(self.op): self.op})

    def results(self):
        tensors = {**self.tensors, **self.constants._buffers}
        leaves = [tensors.get(str(place), leaf) for place, leaf in enumerate(self.leaves)]
        results = pytree.tree_leaves(self.call(self.op, *pytree.tree_unflatten(leaves, self.structure)))
        return [result for result in results if isinstance(result, torch.Tensor) and result.numel()]

    def forward(self):
        return sum((result * probe).sum() for result, probe in zip(self.results(), self.probes, strict=True))

    def expected(self, dtype):
        twin = self.twin().to(dtype)
        twin().backward()
        return {name: _or_zeros(tensor.grad, tensor) for name, tensor in twin.named_parameters()}

    def verdict(self, outcome, reason=""):
        return Verdict(self.op.full_name, self.number, outcome, reason)


def _or_zeros(gradient, tensor):
    return torch.zeros_like(tensor) if gradient is None else gradient


def _random_state(device):
    """A sample for the GPU may draw on the host."""
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])


def _prepare(op, number, sample, device):
    """None where eager PyTorch itself gives nothing to compare with."""
    try:
        module = Sample(op, number, sample)
        state = _random_state(device)
        module.expected(torch.float32)
    except Exception:
        return None
    is_small = all(tensor.numel() <= LARGEST_SAMPLE for tensor in module.parameters())
    return module if is_small and torch.equal(state, _random_state(device)) else None


def collect(op, device, most, seed):
    torch.manual_seed(seed)
    samples = list(enumerate(op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd)))
    random.Random(f"{seed} {op.full_name}").shuffle(samples)
    prepared = filter(None, (_prepare(op, number, sample, device) for number, sample in samples))
    return [module for _, module in zip(range(most or len(samples)), prepared, strict=False)]


def _error(actual, expected):
    """In units of the tolerance. What is not finite must be so on both sides."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    finite = expected.isfinite()
    if not torch.equal(finite, actual.isfinite()):
        return float("inf")
    if not finite.any():
        return 0.0
    actual, expected = actual[finite], expected[finite]
    tolerance = RELATIVE * expected.abs() + ABSOLUTE * expected.abs().max().clamp(min=1)
    return float(((actual - expected).abs() / tolerance).max())


def judge(sample, gradients):
    """A miss is rounding if the result is as near to PyTorch's in f64 as PyTorch's in f32 is, give or take twice."""
    for name, expected in sample.expected(torch.float32).items():
        actual = _or_zeros(gradients.get(name), expected)
        if (error := _error(actual, expected)) <= 1:
            continue
        exact = sample.expected(torch.float64)[name]
        if not _error(actual, exact) <= max(1, 2 * min(_error(expected, exact), 100)):
            kind = "result" if name.startswith("probes") else "gradient of argument"
            return sample.verdict("wrong", f"{kind} {name.partition('.')[2]} is off by {error:.3g} tolerances")
    return sample.verdict("passed")


def _compiled_gradients(samples, device):
    model, batch = nn.ModuleList(sample.twin() for sample in samples), torch.ones(1, device=device)
    trainer = compile_step(
        model, lambda model, one: one[0] * sum(sample() for sample in model), batch, device, allow_unused=True
    )
    gradients = [{} for _ in samples]
    for name, gradient in trainer.gradients(batch).items():
        place, _, rest = name.partition(".")
        gradients[int(place)][rest] = gradient
    return gradients


def _blame(samples, error):
    """The reason for each sample that a refusal names."""
    if not isinstance(error, quipc.CompileError) or re.search(r"ended with status|'q\w+\.\w+' op", str(error)):
        return {}
    problems = [" ".join(problem.split()) for problem in re.split(r"\n(?=\S)", str(error))]
    return {sample: text for sample in samples for text in problems if sample.label in text or len(samples) == 1}


def check(samples, device):
    """Drops the samples that are refused by name, and halves the rest to find any other failure."""
    verdicts = []
    while samples:
        try:
            return verdicts + list(map(judge, samples, _compiled_gradients(samples, device)))
        except Exception as error:
            refused = _blame(samples, error)
            if not refused and len(samples) > 1:
                half = len(samples) // 2
                return verdicts + check(samples[:half], device) + check(samples[half:], device)
            if not refused:
                return [*verdicts, samples[0].verdict("wrong", f"{type(error).__name__}: {error}"[:300])]
        verdicts += [sample.verdict("refused", reason) for sample, reason in refused.items()]
        # Tracing stops at its first refusal, so what it has not seen goes first.
        last = max(map(samples.index, refused))
        samples = [sample for sample in samples[last:] + samples[:last] if sample not in refused]
    return verdicts


def run(names, device="cpu", most=None, seed=0):
    ops = all_ops(device)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        samples = [sample for name in names for sample in collect(ops[name], device, most, seed)]
        steps = range(0, len(samples), SAMPLES_PER_STEP)
        return [verdict for start in steps for verdict in check(samples[start : start + SAMPLES_PER_STEP], device)]


def report(verdicts, verbose):
    counts = collections.defaultdict(collections.Counter)
    for verdict in verdicts:
        counts[verdict.op][verdict.outcome] += 1
        if verdict.outcome == "wrong" or (
            verbose and verdict.outcome == "refused" and counts[verdict.op]["refused"] < 3
        ):
            print(f"{verdict.outcome}: {verdict.op}, sample {verdict.sample}: {verdict.reason}")
    supported = {op: count for op, count in counts.items() if count.keys() != {"refused"}}
    total = sum(supported.values(), collections.Counter())
    print("wholly refused:", *sorted(counts.keys() - supported.keys()))
    print(f"{len(supported)} other ops: {total['passed']} passed, {total['refused']} refused, {total['wrong']} wrong")
    return total["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="regular expressions for OpInfo names; default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--samples", type=int, help="the most for each op, drawn by the seed; default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--verbose", action="store_true", help="also print reasons for refusals")
    arguments = parser.parse_args()
    patterns = arguments.ops or [".*"]
    names = [name for name in all_ops(arguments.device) if any(re.fullmatch(pattern, name) for pattern in patterns)]
    if not names:
        parser.error("no OpInfo has such a name")
    options = arguments.device, arguments.samples, arguments.seed
    if arguments.jobs == 1:
        return bool(report(run(names, *options), arguments.verbose))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        parts = [pool.submit(run, names[start : start + 8], *options) for start in range(0, len(names), 8)]
        return bool(report([verdict for part in parts for verdict in part.result()], arguments.verbose))


if __name__ == "__main__":
    sys.exit(main())
