# RUN: %python %s %t

from archive import case


def logits(g, rows, classes):
    weight = g.parameter("head", f"{classes}x16xf32")
    return g.op("linear", f"{rows}x{classes}xf32", input=g.input(f"{rows}x16xf32"), weight=weight)


# One kernel reads the logits and the targets, and gives the loss and the gradient.
# RUN: %shim %t/soft_targets.pt2 --only=x40 | FileCheck %s --check-prefix=SOFT
# SOFT: row 6x40 {{.*}} in-place ok
# SOFT-NOT: 6x40
@case
def soft_targets(g):
    g.outputs = [g.op("cross_entropy_loss", "f32", logits(g, 6, 40), target=g.input("6x40xf32"))]
    return g.archive()


# The chunks of a head read other labels, but run the same kernel.
# RUN: quipc compile %t/chunked.pt2 --count-overhead=false --memory-budget=8000000 --emit=mlir \
# RUN:   | FileCheck %s --check-prefix=CHUNKS
# CHUNKS: qexec.kernel @[[KERNEL:row[0-9]+_[0-9][0-9]+x2048]] rows
# CHUNKS-NOT: qexec.kernel @row{{[0-9]+_[0-9][0-9]+}}x2048
# CHUNKS-COUNT-2: qexec.launch @[[KERNEL]] ins
@case
def chunked(g):
    g.outputs = [g.op("cross_entropy_loss", "f32", logits(g, 2048, 2048), target=g.input("2048xi64"))]
    return g.archive()
