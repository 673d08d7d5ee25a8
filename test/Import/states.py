# RUN: %python %s %t
from archive import Graph, case, record


# RUN: %import %t/manifest.pt2 | FileCheck %s --check-prefix=MANIFEST
# MANIFEST: quip.micro_batches = 4
# MANIFEST-SAME: #quip.optimizer<kind = "adam",
# MANIFEST-SAME: groups = [<parameters = [@w, @unused], options = {amsgrad = true, lr = 5.000000e-01 : f64}>]>
# MANIFEST-SAME: quip.precision = #quip.precision<fp32>
# MANIFEST-NEXT: quip.state @w parameter : tensor<2xf32>
# MANIFEST-NEXT: quip.state @unused parameter
# MANIFEST-NEXT: quip.state @base frozen
# MANIFEST-NEXT: quip.state @steps buffer
# MANIFEST-NEXT: quip.state @{{train.+}} frozen {label = "train"}
# MANIFEST-NEXT: quip.state @tokens input {copies = 4
# MANIFEST-NEXT: quip.state @loss loss : tensor<f64>
# MANIFEST-NEXT: func.func @train() attributes {quip.per_micro_batch}
# MANIFEST: %[[W:.*]] = quip.read @w
# MANIFEST: quip.mul %[[W]], %[[W]]
# MANIFEST-NOT: quip.write @tokens
# MANIFEST: quip.write @steps
# MANIFEST-NOT: quip.write @tokens
# MANIFEST: quip.write @loss
# MANIFEST: func.func @eval() attributes {quip.per_micro_batch}
# MANIFEST-NEXT: quip.read @steps
# MANIFEST-NOT: quip.write @steps
# MANIFEST: quip.write @loss
@case
def manifest(g):
    w, tied = g.parameter("w", "2xf32"), g.parameter("head", "2xf32", tied_to="w")
    g.parameter("unused", "2xf32")
    g.parameter("base", "2xf32", trainable=False)
    g.op("add_.Tensor", "f32", g.buffer("steps", "f32"), other=1)
    g.buffer("train", "f32")
    g.buffer("empty", "0xf32")
    g.op("add_.Tensor", "3xi64", g.input("3xi64"), other=1)
    evaluation = Graph()
    evaluation.input("3xi64")
    evaluation.outputs = [evaluation.buffer("steps", "f32")]
    optimizer = {"kind": "adam", "groups": [{"parameters": ["w", "base", "unused"], "lr": 0.5, "amsgrad": True}]}
    square = g.op("mul.Tensor", "2xf32", w, other=tied)
    return g.archive(square, evaluation, micro_batches=4, inputs=["tokens"], optimizer=optimizer)


def plain_archive(g, **second):
    g.parameter("a", "4xf32")
    g.parameter("b", "4xf32")
    g.parameter("base", "4xf32", trainable=False)
    records = {"a": record("4xf32", device=second.get("device", "cpu")), "b": record("4xf32", **second)}
    config = {name: {"path_name": "weight_0", "tensor_meta": meta} for name, meta in records.items()}
    model = g.archive()["models/model.json"]
    return {"models/model.json": model, "data/weights/model_weights_config.json": {"config": config}}


# RUN: not %import %t/plain.pt2 2>&1 | FileCheck %s --check-prefix=UNCHECKED
# UNCHECKED: error: {{.*}}plain torch.export archive{{.*}}autograd.Function{{.*}}hooks{{.*}}--allow-plain-export
# RUN: %import %t/plain.pt2 --allow-plain-export --precision=bf16 | FileCheck %s --check-prefix=PLAIN
# PLAIN: quip.precision = #quip.precision<bf16>
# PLAIN-NEXT: quip.state @a parameter
# PLAIN-NEXT: quip.state @base frozen
@case
def plain(g):
    return plain_archive(g)


# RUN: %import %t/meta.pt2 --allow-plain-export | FileCheck %s --check-prefix=UNTIED
# RUN: %import %t/disjoint.pt2 --allow-plain-export | FileCheck %s --check-prefix=UNTIED
# UNTIED: quip.state @a parameter
# UNTIED-NEXT: quip.state @b parameter
@case
def meta(g):
    return plain_archive(g, device="meta")


@case
def disjoint(g):
    return plain_archive(g, offset=4)


# RUN: not %import %t/overlapping.pt2 2>&1 | FileCheck %s --check-prefix=OVERLAP
# OVERLAP: 'a' and 'b' overlap in memory without being the same tensor
@case
def overlapping(g):
    return plain_archive(g, offset=3)


# RUN: not %import %t/bad_states.pt2 2>&1 | FileCheck %s --check-prefix=BAD
# BAD: 'counts' is trainable, but does not hold floats
# BAD: 'phase' has a dtype or layout that is not supported
# BAD: 'w' names tensors that differ in type or in being trainable
# BAD: the manifest does not list the tensor 'unlisted'
# BAD: the graph records no type for 'untyped'
# BAD: 'ragged' has a dynamic shape; export without dynamic_shapes
# BAD: 'nothing' has no elements
# BAD: the manifest names 2 inputs, but a graph has 3
# BAD: the optimizer holds 'w' twice
# BAD: the optimizer holds 'stranger', which no graph has
@case
def bad_states(g):
    g.parameter("counts", "2xi64")
    g.buffer("phase", "2xc64")
    g.parameter("w", "2xf32")
    g.parameter("head", "3xf32", tied_to="w")
    g.buffer("unlisted", "f32")
    untyped = g.buffer("untyped", "f32")
    for tensor_type in ("?xf32", "0xf32", "f32"):
        g.input(tensor_type)
    optimizer = {"kind": "sgd", "groups": [{"parameters": ["w", "w", "stranger"]}]}
    files = g.archive(inputs=["ragged", "nothing"], optimizer=optimizer)
    del g.tensors["unlisted"], g.records[untyped]
    return files


# RUN: not %import %t/two_losses.pt2 2>&1 | FileCheck %s --check-prefix=LOSS -DWHY="the graph has 2 outputs"
# RUN: not %import %t/number_loss.pt2 2>&1 | FileCheck %s --check-prefix=LOSS -DWHY="the graph's output is no tensor"
# RUN: not %import %t/vector_loss.pt2 2>&1 | FileCheck %s --check-prefix=LOSS -DWHY="it is f32[2]"
# RUN: not %import %t/integer_loss.pt2 2>&1 | FileCheck %s --check-prefix=LOSS -DWHY="it is i64[]"
# LOSS: the loss must be a tensor of one float, but [[WHY]]
@case
def two_losses(g):
    g.outputs = [g.input("f32")] * 2
    return g.archive()


@case
def number_loss(g):
    g.outputs = [1.0]
    return g.archive()


@case
def vector_loss(g):
    g.outputs = [g.input("2xf32")]
    return g.archive()


@case
def integer_loss(g):
    g.outputs = [g.input("i64")]
    return g.archive()


# RUN: %import %t/variants.pt2 | FileCheck %s --check-prefix=VARIANTS
# VARIANTS: quip.precision = #quip.precision<fp16>
# VARIANTS-NEXT: quip.state @x input {copies = 4 : si64} : tensor<2x2xf32>
# VARIANTS-NEXT: quip.state @[[SHORT:.+]] input {copies = 3 : si64, label = "x", variant = "short"}
# VARIANTS-NEXT: quip.state @loss loss
# VARIANTS-NEXT: quip.state @[[HITS:.+]] metric {label = "hits"} : tensor<f64>
# VARIANTS-NEXT: func.func @train() attributes {quip.per_micro_batch}
# VARIANTS: quip.matmul {{.*}} -> tensor<2x2xf16>
# VARIANTS: quip.write @[[HITS]]
# VARIANTS: quip.write @loss
# VARIANTS: func.func @"train:short"() attributes {quip.micro_batches = 3 : i64, quip.per_micro_batch}
# VARIANTS: quip.read @[[SHORT]]
# VARIANTS: func.func @"eval:short"() attributes {quip.micro_batches = 3 : i64, quip.per_micro_batch}
# VARIANTS: quip.read @[[SHORT]]
@case
def variants(g):
    x = g.input("2x2xf32")
    g.outputs = [g.op("sum", "f32", g.op("mm", "2x2xf32", x, mat2=x)), g.op("count_nonzero", "i64", x)]
    plain = {"path": "models/model.json", "tensors": {}}
    graphs = {"train": plain, "train:short": plain | {"micro_batches": 3}, "eval:short": plain | {"micro_batches": 3}}
    return g.archive(precision="fp16", micro_batches=4, inputs=["x"], metrics=["hits"], graphs=graphs)


# RUN: not %import %t/vector_metric.pt2 2>&1 | FileCheck %s --check-prefix=METRIC
# METRIC: the metric 'hits' must be a tensor of one number, but it is i64[2]
@case
def vector_metric(g):
    g.outputs = [g.input("f32"), g.input("2xi64")]
    return g.archive(metrics=["hits"])


# The graph of the unsplit batch serves the mean, and that of a micro-batch all else.
# RUN: %import %t/unsplit.pt2 --ranks=2 | FileCheck %s --check-prefix=UNSPLIT
# UNSPLIT: quip.state @x input {copies = 3 : si64} : tensor<12xf32>
# UNSPLIT: quip.state @scale input {shared} : tensor<f32>
# UNSPLIT: quip.unsplit_rows = #quip.rows<rank = 6, micro_batch = 2>
# RUN: %import %t/unsplit.pt2 --accumulate=average | FileCheck %s --check-prefix=PART
# PART: quip.accumulate = #quip.accumulation<average>
# PART: quip.state @x input {copies = 3 : si64} : tensor<2xf32>
# RUN: not %import %t/unsplit.pt2 2>&1 | FileCheck %s --check-prefix=OTHER-RANKS
# OTHER-RANKS: was exported for ranks=2, {{.*}} Export it with ranks=1
def unsplit_archive(g, rows, unsplit_rows):
    whole = Graph()
    for graph, size in ((g, 2), (whole, rows)):
        graph.input(f"{size}xf32")
        graph.input("f32")
    graphs = {"train": {"path": "whole.json", "tensors": {}, "unsplit_rows": unsplit_rows}}
    files = g.archive(micro_batches=3, ranks=2, inputs=["x", "scale"], shared_inputs=["scale"], unsplit_graphs=graphs)
    return files | {"whole.json": whole.archive()["models/model.json"]}


@case
def unsplit(g):
    return unsplit_archive(g, 12, [6, 2])


# RUN: not %import %t/uneven.pt2 --ranks=2 2>&1 | FileCheck %s --check-prefix=UNEVEN
# UNEVEN: 'x' cannot be split by rows
@case
def uneven(g):
    return unsplit_archive(g, 10, [6, 2])


# RUN: not %import %t/empty_part.pt2 --ranks=2 2>&1 | FileCheck %s --check-prefix=EMPTY-PART
# EMPTY-PART: unsplit_rows does not fit micro_batches and ranks
@case
def empty_part(g):
    return unsplit_archive(g, 12, [6, 3])


# RUN: not %import %t/continues_nothing.pt2 --accumulate=sum 2>&1 | FileCheck %s --check-prefix=CONTINUES
# CONTINUES: a variant must continue another
@case
def continues_nothing(g):
    plain = {"path": "models/model.json", "tensors": {}}
    return g.archive(graphs={"train": plain, "train:last": plain | {"continues": "absent"}})
