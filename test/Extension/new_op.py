# A library op and its provider that the compiler has never heard of train as NumPy says they must.

# RUN: %python %s %t

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

ROWS, WIDTH, LAYERS, STEPS, RATE = 512, 16, 6, 3, 0.5
WORK = Path(sys.argv[1])
SQUARE = f"tensor<{WIDTH}x{WIDTH}xf32>"


def write_model(micro_batches=1, op="example.distance"):
    """Each layer is tanh of a tenth of the distances. The op reads a slice of the input, and transposed weights."""
    rows = f"tensor<{ROWS}x{WIDTH}xf32>"
    names = [f"w{layer}" for layer in range(LAYERS)]
    layers = [
        f"""
    %{name} = quip.read @{name} : {SQUARE}
    %t{layer} = quip.transpose %{name} [1, 0] : {SQUARE} -> {SQUARE}
    %d{layer} = example.distance %h{layer}, %t{layer} : ({rows}, {SQUARE}) -> {rows}
    %s{layer} = quip.mul %d{layer}, %tenth : {rows}
    %h{layer + 1} = quip.tanh %s{layer} : {rows}"""
        for layer, name in enumerate(names)
    ]
    last = f"%h{LAYERS}"
    if op != "example.distance":
        layers.append(f"\n    %other = {op} {last} : ({rows}) -> {rows}")
        last = "%other"
    states = "".join(f"\n  quip.state @{name} parameter : {SQUARE}" for name in names)
    split = f", quip.unsplit_rows = #quip.rows<rank = {ROWS}, micro_batch = {ROWS // micro_batches}>"
    copies = f"{{copies = {micro_batches} : si64}}"
    path = WORK / "model.mlir"
    path.write_text(f"""
module attributes {{quip.precision = #quip.precision<fp32>, quip.micro_batches = {micro_batches},
    quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
      <parameters = [{", ".join(f"@{name}" for name in names)}], options = {{lr = {RATE}}}>]>}} {{{states}
  quip.state @x input {copies} : tensor<{ROWS}x{2 * WIDTH}xf32>
  quip.state @loss loss : tensor<f64>
  func.func @train() attributes {{quip.per_micro_batch{split * (micro_batches > 1)}}} {{
    %x = quip.read @x : tensor<{ROWS}x{2 * WIDTH}xf32>
    %h0 = quip.slice %x dim 1 from 3 step 1 : tensor<{ROWS}x{2 * WIDTH}xf32> -> {rows}
    %tenth = quip.constant dense<0.1> : {rows}{"".join(layers)}
    %mean = quip.reduce mean {last} [0, 1] : {rows} -> tensor<1x1xf32>
    %scalar = quip.reshape %mean : tensor<1x1xf32> -> tensor<f32>
    %loss = quip.convert %scalar : tensor<f32> -> tensor<f64>
    quip.write @loss, %loss : tensor<f64>
    return
  }}
}}""")
    return path


def train_by_hand(weights, batches):
    weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
    for batch in batches:
        hidden = [batch[:, 3 : 3 + WIDTH]]
        for weight in weights.values():
            hidden.append(np.tanh(0.1 * np.square(hidden[-1][:, None] - weight.T).sum(-1)))
        gradient = np.full_like(hidden[-1], 1 / hidden[-1].size)
        for weight in reversed(weights.values()):
            by_distance = gradient * (1 - hidden.pop() ** 2) * 0.1
            pulls = 2 * by_distance[..., None] * (hidden[-1][:, None] - weight.T)
            gradient = pulls.sum(1)
            weight += RATE * pulls.sum(0).T
    return weights


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=False)


def compile_model(*flags, **model):
    """Returns the plan's devices."""
    process = run("quipc-example", write_model(**model), "--provider=example", *flags)
    assert process.returncode == 0, process.stderr.decode()
    (WORK / "model.quip").write_bytes(process.stdout)
    return json.loads(run("quipc", "inspect", WORK / "model.quip", "--json").stdout)["devices"]


def check_training(name, *flags, **model):
    plan = compile_model(*flags, **model)
    inputs = "--weights", WORK / "weights.safetensors", "--data", WORK / "batches.safetensors"
    process = run("quipc", "train", WORK / "model.quip", *inputs, "--out", WORK / name, f"--steps={STEPS}")
    assert process.returncode == 0, process.stderr.decode()
    for key, trained in load_file(WORK / name / "weights.safetensors").items():
        np.testing.assert_allclose(trained - first[key], expected[key] - first[key], rtol=1e-3, atol=2e-7)
        assert np.abs(trained - first[key]).max() > 2e-5, key
    return plan


def check_refusal(message, *flags, **model):
    process = run("quipc-example", write_model(**model), *flags)
    assert process.returncode == 1, process.stderr
    assert message in process.stderr.decode(), process.stderr


run("rm", "-rf", WORK)
WORK.mkdir(parents=True)
random = np.random.default_rng(0)
first = {f"w{layer}": random.normal(0, 0.3, (WIDTH, WIDTH)).astype(np.float32) for layer in range(LAYERS)}
batches = random.normal(0, 0.5, (STEPS, ROWS, 2 * WIDTH)).astype(np.float32)
save_file(first, WORK / "weights.safetensors")
save_file({"x": batches}, WORK / "batches.safetensors")
expected = train_by_hand(first, batches)

(plain,) = check_training("plain")
(squeezed,) = check_training("squeezed", f"--budget={plain['total_bytes'] - 2 * ROWS * WIDTH * 4}")
assert squeezed["recomputed_ops"] > 0
stages = check_training("pipelined", "--devices=2", micro_batches=4)
assert len(stages) == 2
assert all(stage["predicted_ms"] > 0 for stage in stages)
(moved,) = check_training("moved", "--workspaces-on-host")
assert moved["host_bytes"] > 0 == plain["host_bytes"]
assert compile_model("--cuda")[0]["target"] == "cuda"

check_refusal("'example.distance' op has no kernel")
check_refusal("the provider 'absent' is not known", "--provider=absent")
check_refusal("the provider 'rogue' touches memory that its call may not", "--provider=rogue")
check_refusal("'example.silent' op does not say how its dimensions map", "--provider=example", op="example.silent")
