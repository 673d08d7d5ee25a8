# RUN: %python %s %t

from archive import case

HOSTILE = 'x"]; evil -> {0} */ \\\n#error evil'


def build(g, module, parameter, batch):
    w, x = g.parameter(parameter, "4x8xf32"), g.input("3x8xf32")
    g.at("model.layer", ("model.py", 4))
    g.metadata["nn_module_stack"] = f"L__self__,,Loss;L__self__layer,model.{module},Layer"
    y = g.op("tanh", "3x4xf32", g.op("linear", "3x4xf32", input=x, weight=w))
    g.outputs = [g.op("mean", "f32", y)]
    return g.archive(inputs=[batch], micro_batches=2)


# What each phase prints can be read back, and the same input gives the same output.
# RUN: quipc compile %t/plain.pt2 --emit=mlir --stop-after=differentiate | quipc-opt \
# RUN:   | FileCheck %s --check-prefix=BACKWARD --implicit-check-not=@update
# BACKWARD: quip.write @w.gradient
# RUN: quipc compile %t/plain.pt2 --emit=mlir --stop-after=optimize | quipc-opt \
# RUN:   | FileCheck %s --check-prefix=OPTIMIZED --implicit-check-not=quip.fusion --implicit-check-not="reduce mean"
# OPTIMIZED: func.func @update
# RUN: quipc compile %t/plain.pt2 --emit=mlir --stop-after=fuse | quipc-opt \
# RUN:   | FileCheck %s --check-prefix=FUSED --implicit-check-not=qexec.
# FUSED: quip.fusion
# RUN: quipc compile %t/plain.pt2 --emit=mlir -o %t/first.mlir
# RUN: quipc compile %t/plain.pt2 --emit=mlir | diff - %t/first.mlir
# RUN: quipc-opt %t/first.mlir --qexec-verify-races | FileCheck %s --check-prefix=PLAN --implicit-check-not=quip.fusion
# PLAN: func.func @refresh
# PLAN: func.func @step
# PLAN-COUNT-4: quip.matmul
# PLAN-NOT: quip.matmul
# PLAN: func.func @gradients
#
# RUN: quipc compile %t/plain.pt2 --emit=dot | FileCheck %s --check-prefix=DOT
# DOT: digraph step {
# DOT: [[PRODUCT:n[0-9]+]] [label="matmul\nlayer"];
# DOT: [[NEXT:n[0-9]+]] [label="row{{[0-9_x]+}}\nlayer"];
# DOT: [[PRODUCT]] -> [[NEXT]];
@case
def plain(g):
    return build(g, "layer", "w", "x")


# Users' names stay text, and never reach generated code.
# RUN: quipc compile %t/plain.pt2 --emit=cuda -o %t/plain.cu
# RUN: quipc compile %t/hostile.pt2 --emit=cuda | diff - %t/plain.cu
# RUN: quipc compile %t/plain.pt2 --emit=cpp -o %t/plain.cpp
# RUN: quipc compile %t/hostile.pt2 --emit=cpp | diff - %t/plain.cpp
# RUN: quipc compile %t/hostile.pt2 --emit=mlir | quipc-opt | FileCheck %s --check-prefix=HOSTILE-MLIR
# HOSTILE-MLIR: quip.state @"x\22]; evil -> {0} */ \\\0A#error evil" parameter
# RUN: quipc compile %t/hostile.pt2 --emit=dot | FileCheck %s --check-prefix=HOSTILE-DOT
# HOSTILE-DOT: [label="matmul\nx\"] evil -{{\\?}}> {{\\?}}{0{{\\?}}} */ \\\n#error evil"];
@case
def hostile(g):
    # An export separates modules by semicolons.
    return build(g, HOSTILE.replace(";", ""), HOSTILE, HOSTILE + "2")


# RUN: quipc compile %t/accented.pt2 --emit=dot | FileCheck %s --check-prefix=ACCENTED
# ACCENTED: [label="matmul\ntête"];
@case
def accented(g):
    return build(g, "tête", "w", "x")


# Nor do they clash with the compiler's own.
# RUN: quipc compile %t/clashing.pt2 --emit=mlir | quipc-opt | FileCheck %s --check-prefix=CLASH
# CLASH: quip.state @{{step.+}} parameter {label = "step"
# CLASH: quip.state @update input
# CLASH: func.func @step(
@case
def clashing(g):
    return build(g, "layer", "step", "update")
