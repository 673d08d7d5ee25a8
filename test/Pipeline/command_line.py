# RUN: rm -rf %t && %python %s %t
# DEFINE: %{compile} = quipc compile %t/linear.pt2
# DEFINE: %{refuses} = 2>&1 | FileCheck %s --check-prefix=ERROR -DWHY
# ERROR: error: [[WHY]]

# RUN: not quipc | FileCheck %s --check-prefix=USAGE
# USAGE: USAGE: quipc
# USAGE: compile - Compile

# RUN: not %{compile} %{refuses}="name the artifact with -o"
# RUN: not %{compile} --emit=cuda --stop-after=fuse %{refuses}="--stop-after needs --emit=mlir"
# RUN: not %{compile} --emit=mlir --clip-grad-norm=0 %{refuses}="--clip-grad-norm must be positive"
# RUN: not %{compile} --emit=mlir --clip-grad-norm=nan %{refuses}="--clip-grad-norm must be positive"
# RUN: not %{compile} --emit=mlir --memory-budget=0 %{refuses}="--memory-budget must be positive"
# RUN: not %{compile} --emit=mlir --host-budget=-1 %{refuses}="--host-budget must not be negative"
# RUN: not %{compile} --emit=mlir --host-link=0 %{refuses}="--host-link must be from"
# RUN: not %{compile} --emit=mlir --state-layout=1:2 %{refuses}="--state-layout needs each device's"
# RUN: not %{compile} --emit=mlir --memory-budget=100 %{refuses}="the step does not fit in"
# RUN: not %{compile} --emit=mlir --memory-budget=20G 2>&1 | grep "a number of bytes, or a size such as 20GiB"
# RUN: not %{compile} --emit=mlir --memory-budget=9999999999TiB 2>&1 | grep "a number of bytes"
# RUN: %{compile} --emit=plan --memory-budget=1.5GiB --host-budget="2 mb" \
# RUN:   | grep '"host_budget":2000000,.*"memory_budget":1610612736,'
# RUN: quipc --version | grep "^quipc [0-9]"
# RUN: not %{compile} --emit=mlir --gpu=A100 --gpu-arch=80 %{refuses}="give --gpu or --gpu-arch, not both"
# RUN: not %{compile} --emit=mlir --gpu=A1000 %{refuses}="the GPU 'A1000' is not known"
# RUN: not env QUIPC_CUDA=11 %{compile} --emit=mlir %{refuses}="QUIPC_CUDA must be 12 or 13"
# RUN: quipc cards | grep "A100-40GB *sm_80 *40,960 MiB"
# RUN: not %{compile} --emit=mlir --gpu-arch=75 %{refuses}="quipc needs a GPU of compute capability 8.0"
# RUN: not %{compile} --emit=mlir -o %t/absent/out.mlir %{refuses}="cannot write '%t/absent/out.mlir'"
# RUN: not quipc compile %t/unused.pt2 --emit=mlir --optimizer=sgd %{refuses}="the archive names its optimizer"

# A failure leaves the last good file alone.
# RUN: echo precious > %t/out && cp %t/out %t/copy
# RUN: not quipc compile %t/unused.pt2 --emit=mlir -o %t/out %{refuses}="no gradient reaches spare"
# RUN: cmp %t/out %t/copy
# RUN: quipc compile %t/unused.pt2 --emit=mlir -o %t/out --allow-unused && not cmp -s %t/out %t/copy

# Each option reaches its pass.
# RUN: %{compile} --emit=mlir | FileCheck %s --check-prefix=DEFAULT --implicit-check-not=without_dropout
# DEFAULT: slot = "second_moment"
# DEFAULT: columns = ["lr", "weight_decay", "beta1", "beta2", "eps"],
# DEFAULT-SAME: initial = array<f64: 1.000000e-03, 1.000000e-02, 9.000000e-01,
# RUN: %{compile} --emit=mlir --optimizer=adam --clip-grad-norm=2 | FileCheck %s --check-prefix=ADAM
# ADAM: "max_grad_norm"], initial = array<f64: 1.000000e-03, 0.000000e+00, 9.000000e-01, {{.*}}, 2.000000e+00>
# RUN: %{compile} --emit=mlir --optimizer=sgd --skip-nonfinite=false --stop-after=optimize \
# RUN:   | FileCheck %s --check-prefix=SGD --implicit-check-not=_moment --implicit-check-not=quip.select
# SGD: func.func @update
# RUN: %{compile} --emit=mlir --verification-program | FileCheck %s --check-prefix=VERIFY
# VERIFY: func.func @gradients_without_dropout
# RUN: not quipc compile %t/summed.pt2 --emit=mlir 2>&1 | FileCheck %s --check-prefix=MEAN
# MEAN: error: the archive holds only one part's graph
# MEAN-NEXT: in head at model.py:4
# RUN: quipc compile %t/summed.pt2 --emit=mlir --accumulate=sum -o %t/out 2>&1 | count 0
# RUN: quipc compile %t/summed.pt2 --emit=mlir --accumulate=average | not cmp -s - %t/out

# RUN: not quipc compile %t/summed.pt2 --emit=mlir --diagnostics=json 2>&1 | FileCheck %s --check-prefix=JSON
# JSON: {"message":"the archive {{.*}} accumulate=\"sum\" {{.*}}\n  in head at model.py:4","severity":"error"}

# A budget that is too small comes with the least that would do, as a number.
# RUN: not %{compile} --emit=plan --memory-budget=100 --diagnostics=json 2> %t/refusal
# RUN: FileCheck %s --check-prefix=LEAST < %t/refusal
# LEAST: {"least_bytes":[[BYTES:[0-9]+]],"message":"the step does not fit {{.*}} would do is [[BYTES]] bytes
# RUN: sed -E 's/^."least_bytes":([0-9]+).*/--memory-budget=\1/' %t/refusal | xargs %{compile} --emit=plan

# MLIR's own flags write to the standard error, and leave the output alone.
# RUN: %{compile} --emit=mlir -o %t/quiet.mlir 2>&1 | count 0
# RUN: %{compile} --emit=mlir -o %t/out --mlir-print-ir-after=quip-differentiate 2>&1 \
# RUN:   | FileCheck %s --check-prefix=AFTER --implicit-check-not="IR Dump" --implicit-check-not=@update
# RUN: cmp %t/out %t/quiet.mlir
# AFTER: IR Dump After {{.*}}quip-differentiate
# AFTER: quip.write @w.gradient
# RUN: %{compile} --emit=mlir -o %t/out --mlir-print-ir-before-all 2>&1 \
# RUN:   | FileCheck %s --check-prefix=BEFORE --implicit-check-not="IR Dump After"
# BEFORE: IR Dump Before {{.*}}quip-declare-programs
# BEFORE: IR Dump Before {{.*}}quip-add-optimizer
# BEFORE: IR Dump Before {{.*}}qexec-pack-buffers
# BEFORE: IR Dump Before {{.*}}qexec-verify-links
# RUN: %{compile} --emit=mlir -o %t/out --mlir-timing 2>&1 | FileCheck %s --check-prefix=TIMING
# TIMING: Execution time report
# TIMING: Import
# TIMING: DeclareProgramsPass
# TIMING: Kernels and output
# TIMING-NOT: Execution time report
# RUN: not %{compile} --emit=mlir --mlir-print-ir-after=absent 2>&1 | grep "Cannot find option named 'absent'"
# RUN: quipc compile --help | head -c 65536 | FileCheck %s --check-prefix=HELP
# HELP: --mlir-print-ir-before=<pass-arg> - Print IR before

# The precision of an archive that does not say.
# DEFINE: %{plain} = quipc compile %t/plain.pt2 --allow-plain-export --emit=mlir
# RUN: %{plain} | FileCheck %s --check-prefix=PRECISION -DIS=bf16
# RUN: %{plain} --target=cpu | FileCheck %s --check-prefix=PRECISION -DIS=fp32
# RUN: %{plain} --precision=fp32 | FileCheck %s --check-prefix=PRECISION -DIS=fp32
# PRECISION: quip.precision = #quip.precision<[[IS]]>

from archive import case, record


def build(g, reduction="mean"):
    w, x = g.parameter("w", "4x8xf32"), g.input("3x8xf32")
    g.at("model.head", ("model.py", 4))
    g.outputs = [g.op(reduction, "f32", g.op("linear", "3x4xf32", input=x, weight=w))]


@case
def linear(g):
    build(g)
    return g.archive(micro_batches=2)


@case
def summed(g):
    build(g, "sum")
    return g.archive(micro_batches=2)


@case
def unused(g):
    g.parameter("spare", "2xf32")
    build(g)
    return g.archive(optimizer={"kind": "adam", "groups": [{"parameters": ["w", "spare"]}]})


@case
def plain(g):
    build(g)
    weights = {"config": {"w": {"path_name": "weight_0", "tensor_meta": record("4x8xf32")}}}
    return {"models/model.json": g.archive()["models/model.json"], "data/weights/model_weights_config.json": weights}
