# RUN: %python %s %t
from archive import Graph, Tensor, case

LIBRARY = "/venv/site-packages/torch/nn/modules/conv.py"


# RUN: not %import %t/unsupported.pt2 2>&1 | FileCheck %s --check-prefix=OPS --implicit-check-not=error:
# OPS: error: cannot import aten.lgamma.default: the op is not supported (in 80 modules)
# OPS-NEXT: in layers.0 at {{.*}}conv.py:7, called from {{.*}}net.py:12
# OPS: error: cannot import aten.digamma.default: the op is not supported
# OPS-NEXT: in head at {{.*}}net.py:20
# OPS: error: cannot import aten.digamma.default: the op is not supported
# OPS-NEXT: {{^ *}}at {{.*}}net.py:21
# OPS: error: cannot import aten.relu.out: argument 'out' is not supported
@case
def unsupported(g):
    x = g.input("2xf32")
    for layer in range(80):
        g.at(f"model.layers.{layer}", ("/app/net.py", 12), (LIBRARY, 7))
        x = g.op("relu", "2xf32", g.op("lgamma", "2xf32", x))
    g.at("model.head", ("/app/net.py", 20))
    x = g.op("digamma", "2xf32", x)
    g.at("model", ("/app/net.py", 21))
    x = g.op("digamma", "2xf32", x)
    return g.archive(g.op("relu.out", "2xf32", x, out=x))


# What only follows from these is not reported.
# RUN: not %import %t/host_logic.pt2 2>&1 | FileCheck %s --check-prefix=HOST --implicit-check-not=error:
# HOST: error: cannot import aten.item.default: it turns a tensor into a Python number{{.*}}keep it a tensor
# HOST-NEXT: net.py:5
# HOST: error: cannot import aten.index.Tensor: its result's shape depends on a tensor's values{{.*}}torch.where
# HOST: error: cannot import aten.nonzero.default: its result's shape depends on a tensor's values
# HOST: error: cannot import higher_order.cond: it branches on a tensor's value{{.*}}torch.where
# HOST: error: cannot import higher_order.while_loop: it loops on a tensor's value{{.*}}fixed number of times
@case
def host_logic(g):
    x, mask, symbol = g.input("2xf32"), g.input("2xi1"), {"as_sym_float": {"as_name": "item"}}
    g.at("model", ("/app/net.py", 5))
    g.node("aten.item.default", [symbol], [("self", x)])
    g.node("aten._assert_scalar.default", [], [("self", symbol)])
    g.op("mul.Tensor", "2xf32", x, other=symbol)
    chosen = g.op("relu", "?xf32", g.op("index.Tensor", "?xf32", x, indices=[mask]))
    g.op("nonzero", "?x1xi64", mask)
    g.region("cond", [mask], Graph(), [x], "2xf32")
    g.region("while_loop", [], Graph(), [x], "2xf32")
    return g.archive(chosen)


# RUN: not %import %t/mutation.pt2 2>&1 | FileCheck %s --check-prefix=WRITE --implicit-check-not=error:
# WRITE: error: cannot import aten.zero_.default: it changes the parameter 'w'
# WRITE: error: cannot import aten.zero_.default: it changes the parameter 'base'
# WRITE: error: cannot import aten.neg_.default: it writes to an expanded tensor
# WRITE: error: cannot import aten.relu_.default: it changes a tensor that has a gradient{{.*}}straight-through
# WRITE: error: cannot import aten.exp_.default: it changes a tensor that has a gradient
# WRITE: error: cannot import aten.add_.Tensor: it writes a value that has a gradient into a detached tensor
# WRITE: error: cannot import aten.mul_.Tensor: a result of f32[2] does not fit in place of i64[2]
# WRITE: error: cannot import aten.ones_.default: it has no in-place form
@case
def mutation(g):
    w, x = g.parameter("w", "2xf32"), g.input("2xf32")
    g.op("zero_", "f32", g.op("select.int", "f32", w, dim=0, index=0))
    g.op("zero_", "2xf32", g.parameter("base", "2xf32", trainable=False))
    g.op("neg_", "3x2xf32", g.op("expand", "3x2xf32", x, size=[3, 2]))
    hidden = g.op("sin", "2xf32", w)
    g.op("relu_", "2xf32", g.op("detach", "2xf32", hidden))
    body = Graph()
    body.outputs = [body.op("exp_", "2xf32", body.placeholder("2xf32"))]
    g.region("wrap_with_set_grad_enabled", [False], body, [hidden], "2xf32")
    g.op("add_.Tensor", "2xf32", g.op("detach", "2xf32", x), other=w)
    g.op("mul_.Tensor", "2xi64", g.input("2xi64"), other=0.5)
    g.op("ones_", "2xf32", size=[2])
    return g.archive()


# RUN: not %import %t/malformed.pt2 2>&1 | FileCheck %s --check-prefix=GRAPH --implicit-check-not=error:
# GRAPH: error: {{.*}} the graph does not define 'ghost'
# GRAPH: error: {{.*}} the graph records no result
# GRAPH: error: {{.*}} the graph records no type for 'ghost'
# GRAPH: error: {{.*}} its result's dtype or layout is not supported
# GRAPH: error: {{.*}} it gives f32[2], but the graph records f32[3]
# GRAPH: error: {{.*}} it gives f32[2], but the graph records i64[2]
# GRAPH: error: {{.*}} it has 1 results, but the graph records 2
# GRAPH: error: {{.*}} it lacks a mode or a body
# GRAPH: error: {{.*}} its operands or results do not match its body's
# GRAPH: error: {{.*}} its body does not define 'ghost'
# GRAPH: error: {{.*}} its dtype is not supported
@case
def malformed(g):
    x, ghost = g.input("2xf32"), Tensor("ghost")
    g.op("sin", "2xf32", ghost)
    g.node("aten.sin.default", [], [("self", x)])
    g.node("aten.sin.default", [ghost], [("self", x)])
    for result_type in ("2xc64", "3xf32", "2xi64", ["2xf32", "2xf32"]):
        g.op("sin", result_type, x)
    body = Graph()
    body.outputs = [ghost]
    g.region("wrap_with_set_grad_enabled", [], body, [], "2xf32")
    g.region("wrap_with_set_grad_enabled", [False], body, [x], "2xf32")
    g.region("wrap_with_set_grad_enabled", [False], body, [], "2xf32")
    g.region("wrap_with_autocast", ["cuda", {"as_scalar_type": 5}, True, False], body, [], "2xf32")
    return g.archive()
