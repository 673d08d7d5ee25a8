# The forms that later passes look for. The Python tests check the numbers.
# RUN: %python %s %t
from archive import Graph, case, dtype


# RUN: %import %t/autocast.pt2 | FileCheck %s --check-prefix=CAST
# CAST: %[[W:.*]] = quip.convert {{.*}} tensor<4x4xf32> -> tensor<4x4xbf16>
# CAST: %[[T:.*]] = quip.transpose %[[W]]
# CAST: quip.matmul %{{.*}}, %[[T]] plus {{.*}} -> tensor<6x4xbf16>
# CAST: quip.sigmoid {{.*}}xf32>
# CAST: quip.convert {{.*}} -> tensor<2x3x4xbf16>
# CAST: quip.softmax {{.*}}xf32>
# CAST-NOT: bf16
# CAST: quip.matmul {{.*}} -> tensor<6x4xf32>
# CAST: quip.matmul {{.*}} -> tensor<6x4xbf16>
@case
def autocast(g):
    w, x = g.parameter("w", "4x4xf32"), g.input("2x3x4xf32")
    x = g.op("linear", "2x3x4xf16", input=x, weight=w, bias=g.parameter("b", "4xf32"))
    x = g.op("softmax.int", "2x3x4xbf16", g.op("silu", "2x3x4xf32", x), dim=-1)
    body = Graph()
    body.outputs = [body.op("matmul", "2x3x4xf32", body.placeholder("2x3x4xf32"), other=body.placeholder("4x4xf32"))]
    x = g.region("wrap_with_autocast", ["cpu", dtype("bf16"), False, False], body, [x, w], "2x3x4xf32")
    return g.archive(g.op("matmul", "2x3x4xf32", x, other=w), precision="bf16")


# RUN: %import %t/no_grad.pt2 | FileCheck %s --check-prefix=GRAD
# GRAD: %[[SIN:.*]] = quip.sin
# GRAD-NEXT: %[[STOPPED:.*]] = quip.stop_gradient %[[SIN]]
# GRAD-NEXT: %[[COS:.*]] = quip.cos %[[STOPPED]]
# GRAD-NEXT: quip.mul %[[COS]]
@case
def no_grad(g):
    w, body = g.parameter("w", "2xf32"), Graph()
    body.outputs = [body.op("cos", "2xf32", body.op("sin", "2xf32", body.placeholder("2xf32")))]
    scale = g.region("wrap_with_set_grad_enabled", [False], body, [w], "2xf32")
    return g.archive(g.op("mul.Tensor", "2xf32", scale, other=w))


# RUN: %import %t/language_model.pt2 | FileCheck %s --check-prefix=LM
# LM: quip.check_index {{.*}} in 0 to 10 : tensor<2x3xi64>
# LM: quip.gather {{.*}} dim 0
# LM: quip.dropout {{.*}} stream = 0
# LM-NOT: quip.dropout
# LM-NOT: quip.concat
# LM: quip.attention {{.*}} with {{.*}} stream = 1 {{.*}} tensor<2x1x3x3xi1>) -> tensor<2x3x1x4xf32>
# LM: %[[LABELS:.*]] = quip.check_index {{.*}} in 0 to 4 or -100
# LM: %[[VALID:.*]] = quip.compare ne %[[LABELS]]
# LM: quip.reduce sum {{.*}} -> tensor<1xi64>
# LM: %[[COUNT:.*]] = quip.convert {{.*}} tensor<i64> -> tensor<f32>
# LM: %[[ROWS:.*]] = quip.cross_entropy
# LM: quip.select %[[VALID]], %[[ROWS]]
# LM: quip.div %{{.*}}, %[[COUNT]]
@case
def language_model(g):
    heads = "2x1x3x4xf32"
    x = g.op("embedding", "2x3x4xf32", weight=g.parameter("w", "10x4xf32"), indices=g.input("2x3xi64"))
    x = g.op("dropout", heads, input=g.op("unsqueeze", heads, x, dim=1), p=0.1, train=True)
    x = g.op("dropout", heads, input=x, p=0.1, train=False)
    cached = g.op("cat", heads, tensors=[g.op("clone", "0xf32", g.buffer("cache", "0xf32")), x], dim=-2)
    mask = g.input("3x3xi1")
    x = g.op("scaled_dot_product_attention", heads, query=x, key=cached, value=x, attn_mask=mask, dropout_p=0.1)
    logits = g.op("view", "6x4xf32", x, size=[-1, 4])
    g.outputs = [g.op("cross_entropy_loss", "f32", logits, target=g.input("6xi64"))]
    return g.archive()


# RUN: %import %t/means.pt2 | FileCheck %s --check-prefix=MEAN
# MEAN: quip.reduce mean {{.*}} tensor<5x3xf32> -> tensor<1x1xf32>
# MEAN: quip.reduce mean {{.*}} tensor<5x1xf32> -> tensor<1x1xf32>
# MEAN-NOT: quip.div
@case
def means(g):
    w, x = g.parameter("w", "5x3xf32"), g.input("5x3xf32")
    squared = g.op("mse_loss", "f32", w, target=x)
    g.metadata = {"torch_fn": "kl_div_1;function.kl_div"}
    batch_mean = g.op("div.Tensor", "f32", g.op("kl_div", "f32", w, target=x, reduction=2), other=5)
    g.outputs = [g.op("add.Tensor", "f32", squared, other=batch_mean)]
    return g.archive()


# RUN: %import %t/infinity.pt2 | FileCheck %s --check-prefix=INF
# INF: quip.constant dense<0xFF800000>
@case
def infinity(g):
    return g.archive(g.op("full", "2xf32", size=[2], fill_value=float("-inf")))
