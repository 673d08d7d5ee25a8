# RUN: %python %s %t
# RUN: not %import %t/absent.pt2 2>&1 | FileCheck %s -DWHY="No such file or directory"
# RUN: not %import %s 2>&1 | FileCheck %s -DWHY="not a zip file"
# RUN: not %import %t/no_model.pt2 2>&1 | FileCheck %s -DWHY="the archive has no models/model.json"
# RUN: not %import %t/not_json.pt2 2>&1 | FileCheck %s -DWHY="models/model.json is not JSON"
# RUN: not %import %t/damaged.pt2 2>&1 | FileCheck %s -DWHY="extra/quipc.json is damaged"
# RUN: not %import %t/version.pt2 2>&1 | FileCheck %s -DWHY="another release of quipc wrote this"
# RUN: not %import %t/precision.pt2 2>&1 | FileCheck %s -DWHY="expected fp32, bf16, fp16 or fp8"
# RUN: not %import %t/micro_batches.pt2 2>&1 | FileCheck %s -DWHY="expected a positive number"
# RUN: not %import %t/graphs.pt2 2>&1 | FileCheck %s -DWHY="expected train, and optionally eval"
# RUN: not %import %t/optimizer.pt2 2>&1 | FileCheck %s -DWHY="unknown optimizer at extra/quipc.json.optimizer.kind"
# RUN: not %import %t/option.pt2 2>&1 | FileCheck %s -DWHY="unknown optimizer option"
# RUN: not %import %t/no_rule.pt2 2>&1 | FileCheck %s -DWHY="a group names one that is missing"
# RUN: not %import %t/few_rules.pt2 2>&1 | FileCheck %s -DWHY="expected one for each parameter"
# RUN: not %import %t/reserved.pt2 2>&1 | FileCheck %s -DWHY="a name is empty or reserved"
# RUN: not %import %t/rule_inputs.pt2 2>&1 | FileCheck %s --check-prefix=MISFIT
# RUN: not %import %t/rule_shape.pt2 2>&1 | FileCheck %s --check-prefix=MISFIT
# RUN: not %import %t/rule_number.pt2 2>&1 | FileCheck %s --check-prefix=MISFIT
# RUN: %import %t/rule.pt2
# RUN: not %import %t/nameless.pt2 2>&1 | FileCheck %s -DWHY="expected a name"
# RUN: not %import %t/schema.pt2 2>&1 | FileCheck %s -DWHY="expected major version 8"
# RUN: not %import %t/functionalized.pt2 2>&1 | FileCheck %s -DWHY="run_decompositions() erases no_grad regions"
# RUN: not %import %t/token.pt2 2>&1 | FileCheck %s -DWHY="effect tokens are not supported"
# RUN: not %import %t/union.pt2 2>&1 | FileCheck %s -DWHY="expected an object with one field"
# RUN: not %import %t/number.pt2 2>&1 | FileCheck %s -DWHY="expected number"
# RUN: not %import %t/huge.pt2 2>&1 | FileCheck %s -DWHY="sizes are negative or too large"
# RUN: not %import %t/strides.pt2 2>&1 | FileCheck %s -DWHY="as many strides"
# RUN: not %import %t/variant.pt2 2>&1 | FileCheck %s -DWHY="train:NAME and eval:NAME"
# RUN: not %import %t/metrics.pt2 2>&1 | FileCheck %s -DWHY="expected distinct names"
# RUN: not %import %t/nested.pt2 2>&1 | FileCheck %s -DWHY="nests deeper than the limit of 256 levels"
# RUN: not %import %t/rank.pt2 2>&1 | FileCheck %s -DWHY="at most 64 sizes"
# RUN: not %import %t/calls.pt2 2>&1 | FileCheck %s -DWHY="more calls than the limit of 200,000"
# RUN: not %import %t/many_micro_batches.pt2 2>&1 | FileCheck %s -DWHY="up to the limit of 65,536"
# RUN: not %import %t/far_strides.pt2 2>&1 | FileCheck %s -DWHY="the limit is 2^48 elements"
# CHECK: error: cannot read {{.*}}[[WHY]]
# MISFIT: error: the optimizer's rule 'r' does not fit 'w'

# RUN: not %import %t/good.pt2 --precision=bf16 2>&1 | FileCheck %s --check-prefix=PRECISION
# PRECISION: good.pt2 was exported for fp32; export it again for bf16
from archive import Graph, case, record, write

MODEL = "models/model.json"

write("good", Graph().archive())
write("no_model", {"version": "1"})
write("not_json", {MODEL: "{"})
damaged = write("damaged", Graph().archive())
damaged.write_bytes(damaged.read_bytes().replace(b'"fp32"', b'"bf16"'))

write("version", Graph().archive(version=3))
write("precision", Graph().archive(precision="fp4"))
write("micro_batches", Graph().archive(micro_batches=0))
write("many_micro_batches", Graph().archive(micro_batches=2**40))
write("graphs", Graph().archive(graphs={}))
write("variant", Graph().archive(graphs={name: {"path": MODEL, "tensors": {}} for name in ("train", "train:a b")}))
write("metrics", Graph().archive(metrics=["accuracy", "accuracy"]))
write("nested", {MODEL: '["]]]", "\\"", ' + "[" * 10**6})
write("optimizer", Graph().archive(optimizer={"kind": "lion", "groups": []}))
write("option", Graph().archive(optimizer={"kind": "sgd", "groups": [{"parameters": [], "rho": 1}]}))


def with_rule(weights="2xf32", slots=(), **changes):
    types = {"gradient": weights, "weights": weights, "lr": "f64"}
    inputs = [{"as_tensor": {"name": name}} for name in types]
    records = {name: record(text) for name, text in types.items()}
    rule = {"inputs": inputs, "outputs": inputs[:1], "nodes": [], "tensor_values": records}
    group = {"kind": "traced", "parameters": ["w"], "rules": ["r"], "numbers": {"lr": 1}, **changes}
    rules, g = {"r": {"graph": rule, "slots": slots, "numbers": ["lr"]}}, Graph()
    return g.archive(g.parameter("w", "2xf32"), optimizer={"kind": "traced", "groups": [group], "rules": rules})


write("rule", with_rule())
write("no_rule", with_rule(rules=["other"]))
write("few_rules", with_rule(rules=[]))
write("reserved", with_rule(numbers={"max_grad_norm": 1}))
write("rule_inputs", with_rule(slots=["average"]))
write("rule_shape", with_rule(weights="3xf32"))
write("rule_number", with_rule(numbers={}))


@case
def nameless(g):
    g.buffer("", "f32")
    return g.archive()


@case
def schema(g):
    files = g.archive()
    files[MODEL]["schema_version"]["major"] = 9
    return files


@case
def functionalized(g):
    files = g.archive()
    files[MODEL]["graph_module"]["signature"]["output_specs"].append({"buffer_mutation": {}})
    return files


@case
def token(g):
    g.specs.append({"token": {}})
    return g.archive()


@case
def union(g):
    return g.archive(g.op("scalar_tensor", "f32", s={}))


@case
def number(g):
    return g.archive(g.op("scalar_tensor", "f32", s={"as_float": "many"}))


@case
def huge(g):
    return g.archive(g.input(f"{2**32}x{2**32}xf32"))


@case
def strides(g):
    return g.archive(g.placeholder("2x2xf32", strides=[1]))


@case
def far_strides(g):
    return g.archive(g.placeholder("4xf32", strides=[2**62]))


@case
def rank(g):
    return g.archive(g.input("1x" * 65 + "f32"))


@case
def calls(g):
    files = g.archive()
    g.nodes += [{}] * 200_000
    return files
