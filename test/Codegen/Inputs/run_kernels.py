"""Runs an archive's CUDA kernels on the host under sanitizers, and compares them with the CPU target's.

Prints a line for each kernel, with its tiling, so that a test can check that it reached the tiling it is about.
Other arguments go to `quipc compile`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ELEMENTS = {"float": "F32", "double": "F64"}
LAUNCH = r"// <<<(\d+), (\d+), (\d+)>>>\((.*)\)"
# Starts the name of a kernel's second form, which takes the numbers of a tile and of a thread.
EPILOGUE = "tile_"
PROVIDERS_FILE = "// A provider's file, which is compiled by itself.\n"
FEATURES = {
    "ragged-rows": r"hasRow = pass",
    "ragged-columns": r"&& first <",
    "kept": r"Kept\[",
    "held": r"Held\[",
    "vector-guard": r"else \S+ = \{\}",
    "scalar-guard": r"\? unpack\(p",
    "gather": r"const Index v\d+ = Min::of",
    "atomic": r"atomicAdd",
    "ordered": r"\[target\] \+=",
    "random": r">> v",
    "branches": r"else if",
    "tensor-cores": r"TiledHadamard",
    "sparse": r"TiledHadamard<.*true>",
    "pieces": r"put\(first \+ [1-9]",
    "warp-groups": r"GroupHadamard",
    "column-sums": r"Signs(?s:.*)Totals",
    "every-other": r"EveryOther",
    "interleaved": r"storeInterleaved",
}
COMPILER_FLAGS = [
    "-std=c++17",
    "-O0",  # Keeps each barrier at one address.
    "-g1",
    "-ffp-contract=off",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    f"-I{Path(__file__).parent}",
]


def split_kernels(text):
    """The prelude, and each kernel's text by name. Of providers' files, only the epilogues run on a host."""
    generated, _, provided = text.partition(PROVIDERS_FILE)
    prelude, *kernels = re.split("^(?=// <<<)", generated, flags=re.MULTILINE)
    kernels += re.findall(r"^// <<<.*?^}\n", provided, flags=re.MULTILINE | re.DOTALL)
    return prelude, {re.search(r"(\w+_\d+x\d+)\(", kernel)[1]: kernel.replace('extern "C" ', "") for kernel in kernels}


def find_overwrites(program):
    """For each kernel, the outputs that some launch puts in an input's buffer: {output: input}."""
    buffers, overwrites = {}, {}
    for line in program.splitlines():
        if view := re.search(r"(%\w+) = qexec.view (%\w+)", line):
            buffers[view[1]] = view[2]
        elif launch := re.search(r"qexec.launch @(\w+)(.*) outs\((.*?):", line):
            inputs, outputs = ([buffers[view] for view in re.findall(r"%\w+", launch[group])] for group in (2, 3))
            shared = {len(inputs) + i: inputs.index(buffer) for i, buffer in enumerate(outputs) if buffer in inputs}
            overwrites[launch[1]] = max(overwrites.get(launch[1], {}), shared, key=len)
    return overwrites


def describe(name, cuda, threads, overwrites):
    def find(pattern):
        return int(match[1]) if (match := re.search(pattern, cuda)) else 1

    width, lanes, steps = find(r"x = thread\S* % (\d+)"), find(r"lane < (\d+)"), find(r"step < (\d+)")
    tiling = f"lanes={lanes} width={width} height={threads // width} steps={steps}"
    features = [feature for feature, pattern in FEATURES.items() if re.search(pattern, cuda)]
    if (owners := find(r"target / \d+ % (\d+)")) > 1:
        features.append(f"owners={owners}")
    if overwrites:
        features.append("in-place")
    return " ".join([re.sub(r"\d+_(?=\d+x)", " ", name), tiling, *features])


def find_sum_type(cuda):
    """The narrowest type that a kernel adds in an order of its own."""
    if transformed := re.findall(r"Hadamard<(\w+)", cuda):
        # Rows without tensor cores are held in f32, whatever they are rounded to.
        transformed += re.findall(r"roundTo(\w+)\((?:v\d+Vector|unpack\(\*)", cuda)
        return min(
            (ELEMENTS.get(name, name.capitalize()) for name in transformed), key=["Bf16", "F16", "F32", "F64"].index
        )
    terms = re.findall(r"(?:Sum::of|atomicAdd)\(.*, (v\d+)\);", cuda)
    terms += re.findall(r"Lanes\[lane\] = (v\d+);", cuda)  # of a RunningSum
    return next((kind for name, kind in ELEMENTS.items() for term in terms if f"{name} {term} =" in cuda), "I64")


def write_case(name, cuda, cpu, overwrites):
    blocks, threads, shared_bytes, signature = re.match(LAUNCH, cuda).groups()
    operands, arguments = [], []
    for number, (element, size) in enumerate(re.findall(r"(\w+)\[(\d+)\]", signature)):
        use = "Accumulate" if re.search(rf"p{number}\[.*\] \+=", cpu) else "Write"
        use = "Read" if f"const {element} *p{number} =" in cpu else use
        use = "Decode" if f"const {element} *__restrict__ p{number} =" in cpu else use
        kind = ELEMENTS.get(element, element.capitalize())
        operands.append(f"{{Element::{kind}, {size}, Use::{use}, {overwrites.get(number, -1)}}}")
        arguments.append(f"({element if element in ('bool', *ELEMENTS) else 'cuda::' + element} *)p[{number}]")
    if name.startswith(EPILOGUE):
        arguments += ["blockIdx.x", "threadIdx.x"]
    twin = name.removeprefix(EPILOGUE)
    return f"""run({{"{describe(name, cuda, int(threads), overwrites)}",
      [](void *const *p) {{ cuda::{name}({", ".join(arguments)}); }}, {blocks}, {threads}, {shared_bytes},
      cpu::{twin}, {re.match(LAUNCH, cpu)[1]}, Element::{find_sum_type(cuda)}, {{{", ".join(operands)}}}}});"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("archive")
    parser.add_argument("--only", default="", help="a pattern for the names of the kernels to run")
    parser.add_argument("--plant", nargs=2, metavar=("OLD", "NEW"), help="a fault to put in the CUDA text")
    options, flags = parser.parse_known_args()

    def emit(output):
        return subprocess.check_output(["quipc", "compile", options.archive, f"--emit={output}", *flags], text=True)

    cuda_text = emit("cuda").replace("reinterpret_cast", "shim::alignedCast")
    if options.plant:
        cuda_text = cuda_text.replace(*options.plant)
    cuda_prelude, cuda = split_kernels(cuda_text)
    cpu_prelude, cpu = split_kernels(emit("cpp"))
    overwrites = find_overwrites(emit("mlir"))
    names = [name for name in cuda if re.search(options.only, name)]
    if not names:
        sys.exit("there is no kernel to run")

    plain = {name: name.removeprefix(EPILOGUE) for name in names}
    source = [
        '#include "CompareKernels.h"',
        *("namespace cuda {", cuda_prelude, *(cuda[name] for name in names), "}"),
        *("namespace cpu {", cpu_prelude, *(cpu[name] for name in dict.fromkeys(plain.values())), "}"),
        "int main() {\nusing namespace check;",
        *(write_case(name, cuda[name], cpu[plain[name]], overwrites[plain[name]]) for name in names),
        "}",
    ]
    # It stays beside the archive, because the sanitizers' reports refer to its lines.
    path = Path(options.archive).with_suffix(".cpp")
    path.write_text("\n".join(source))
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "kernels"
        subprocess.check_call([shutil.which("clang++-22") or "c++", *COMPILER_FLAGS, path, "-o", program])
        # Kernels allocate nothing, and each fiber would get a second stack of megabytes.
        sanitizer = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        return subprocess.call([program], env=os.environ | sanitizer)


if __name__ == "__main__":
    sys.exit(main())
