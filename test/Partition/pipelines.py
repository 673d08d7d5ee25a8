# RUN: rm -rf %t && %python %s %t
# DEFINE: %{plan} = %python %S/Inputs/summarize.py %t

# One forward, one backward: a stage begins as many micro-batches as there are stages from it on. Its weights'
# gradients wait for as many turns as there are stages before it.
# RUN: %{plan} six --devices=3 | FileCheck %s
# CHECK: device 0 [layers.0 layers.1]: F0 F1 F2 B0 F3 B1 F4 B2 F5 B3 B4 B5
# CHECK: device 1 [layers.2 layers.3]: F0 F1 B0 F2 B1 W0 F3 B2 W1 F4 B3 W2 F5 B4 W3 B5 W4 W5
# CHECK: device 2 [layers.4 layers.5]: X0 X1 X2 W0 X3 W1 X4 W2 X5 W3 W4 W5

# They do not wait where memory is short.
# RUN: %{plan} six --devices=3 --count-overhead=false --memory-budget=1000000000,1000000000,76000000 \
# RUN:   --placement=layers.2=1 --placement=layers.4=2 | FileCheck %s --check-prefix=PROMPT
# PROMPT: device 1 [layers.2 layers.3]: F0 F1 B0 F2 B1 W0
# PROMPT: device 2 [layers.4 layers.5]: X0 X1 X2 X3 X4 X5

# Without them, 8 stages with 16 micro-batches would idle for over 30% of the time.
# RUN: %{plan} deep --devices=8 | FileCheck %s --check-prefix=DEEP
# DEEP: idle {{1[0-9]|2[0-5]}}%

# A device that also has the last stage does not wait for each micro-batch to come round.
# RUN: %{plan} six --devices=3 --placement=layers.5=0 | FileCheck %s --check-prefix=BACK
# BACK: device 0 [layers.0 {{.*}}layers.5]: F0 F1 X0 F2 X1

# A stage sends its gradient first, and receives its next micro-batch while it computes those of its weights.
# RUN: quipc compile %t/six.pt2 --devices=3 --emit=mlir | FileCheck %s --check-prefix=EARLY
# EARLY-LABEL: module @device1
# EARLY: qexec.send {{.*}} phase 3{{.*}}micro_batch = 1
# EARLY-NOT: qexec.send
# EARLY: qexec.receive {{.*}} phase 1{{.*}}micro_batch = 3
# EARLY-NOT: qexec.send
# EARLY: quip.matmul {{.*}} plus

# Memory does not grow with the micro-batches.
# RUN: %{plan} dozen --devices=3 | grep memory > %t/dozen
# RUN: %{plan} many --devices=3 | grep memory | diff - %t/dozen

# A device with little memory gets less of the model.
# RUN: %{plan} wide --devices=2 --memory-budget=800000000,2000000000 | FileCheck %s --check-prefix=SMALL
# SMALL: device 0 [layers.0 layers.1]
# RUN: not quipc compile %t/six.pt2 --devices=2 --memory-budget=1000000000,100 --emit=plan 2>&1 \
# RUN:   | FileCheck %s --check-prefix=REFUSED
# REFUSED: error: the step does not fit in 100 B on device 1

# A tied weight's gradients are exchanged, and all vote before any update.
# RUN: quipc compile %t/tied.pt2 --devices=2 --emit=mlir | FileCheck %s --check-prefix=TIED
# TIED-LABEL: module @device0
# TIED: func.func @step
# TIED: qexec.receive 1 phase 2
# TIED: qexec.send 0 phase 0
# TIED: qexec.receive 2 phase 1
# TIED: qexec.agree
# TIED-LABEL: module @device1
# TIED: replica_of = @w0

# With ranks, a bucket of gradients leaves while backward goes on.
# RUN: quipc compile %t/wide.pt2 --ranks=2 --emit=mlir | FileCheck %s --check-prefix=RANKS
# RANKS: func.func @step
# RANKS: qexec.all_reduce sum({{.*}} : memref<8388608xf32>)
# RANKS: quip.matmul
# RANKS: qexec.all_reduce sum({{.*}} : memref<8388608xf32>)
# RANKS: qexec.agree

# RUN: quipc compile %t/six.pt2 --devices=3 --target=cpu -o %t/six.quip
# RUN: quipc inspect %t/six.quip | FileCheck %s --check-prefix=TABLE
# TABLE: cpu, 3 devices
# TABLE: predicted with one H100 for each device: {{.*}} of it waiting
# TABLE: 1 1 {{.*}} ms 48.00 MiB layers.2 to 3
# TABLE: Memory of device 2
# RUN: quipc compile %t/six.pt2 --devices=3 --emit=dot | grep -c dashed | FileCheck %s --check-prefix=EDGES
# EDGES: 24

from archive import case


def build(g, layers, width=1024, tied=False, **manifest):
    hidden = f"1024x{width}xf32"
    weights = [g.parameter(f"w{layer}", f"{width}x{width}xf32") for layer in range(layers - tied)]
    h = g.input(hidden)
    for layer, weight in enumerate(weights + weights[:tied]):
        g.at(f"model.layers.{layer}", ("model.py", 1))
        h = g.op("tanh", hidden, g.op("linear", hidden, input=h, weight=weight))
    g.outputs = [g.op("mean", "f32", h)]
    return g.archive(precision="fp32", **manifest)


@case
def six(g):
    return build(g, 6, micro_batches=6)


@case
def dozen(g):
    return build(g, 6, micro_batches=12)


@case
def many(g):
    return build(g, 6, micro_batches=40)


@case
def deep(g):
    return build(g, 32, width=4096, micro_batches=16)


@case
def tied(g):
    return build(g, 4, tied=True)


@case
def wide(g):
    return build(g, 6, width=4096)
