# RUN: rm -rf %t && %python %s %t
# RUN: quipc compile %t/small.pt2 --target=cpu --memory-budget=1048576 -o %t/small.quip
# RUN: quipc compile %t/deep.pt2 --target=cpu -o %t/deep.quip
from archive import case


def layers(g, names):
    x = g.input("64x32xf32")
    for number, name in enumerate(names):
        g.at(f"model.{name}", ("model.py", 1))
        x = g.op("mm", "64x32xf32", x, mat2=g.parameter(f"w{number}", "32x32xf32"))
    return g.archive(x)


# RUN: quipc inspect %t/small.quip | FileCheck %s --check-prefix=TABLE
# TABLE: small.quip
# TABLE-NEXT: cpu, fp32, 1 micro-batch; trains 3 tensors with 3,072 elements
# TABLE-NEXT: kernels a step: {{.*}} generated, 8 matrix products, 0 fused attentions
# TABLE: 0 B frozen tensors
# TABLE-NEXT: 12.00 KiB parameters
# TABLE-NEXT: 12.00 KiB gradients
# TABLE: 8.00 KiB inputs
# TABLE-NEXT: KiB arena, with at most {{.*}} KiB in use
# TABLE-NEXT: KiB total
# TABLE-NEXT: 1.00 MiB budget
# TABLE: Largest temporaries at the step's peak
# TABLE-DAG: 8.00 KiB module 0: 1 x f32[64, 32]
# TABLE-DAG: 8.00 KiB </script><img>: 1 x f32[64, 32]

# The JSON is the compiler's plan.
# RUN: quipc inspect %t/small.quip --json | %python -m json.tool --sort-keys > %t/inspected.json
# RUN: quipc compile %t/small.pt2 --target=cpu --memory-budget=1048576 --emit=plan \
# RUN:   | %python -m json.tool --sort-keys | diff - %t/inspected.json


# RUN: quipc inspect %t/small.quip --html -o %t/small.html
# RUN: quipc inspect %t/small.quip --html | diff - %t/small.html
# RUN: %python %S/Inputs/check_page.py %t/small.html | FileCheck %s --check-prefix=PAGE
# The compiler draws the same without compiling a kernel.
# RUN: quipc compile %t/small.pt2 --target=cpu --memory-budget=1048576 --emit=html \
# RUN:   | sed s/small.pt2/small.quip/ | diff - %t/small.html
# RUN: quipc compile %t/small.pt2 --gpu=A100 --emit=html | FileCheck %s --check-prefix=TIME
# TIME: predicted for the A100{{.*}}: 0.{{[0-9]+}} ms a step
# PAGE: budget 1048576
# PAGE-DAG: module 0: 1 x f32[64, 32]
# PAGE-DAG: </script><img>: 1 x f32[64, 32]
@case
def small(g):
    return layers(g, ["0", "</script><img>", "head"])


# The layers of a deep model share their rows. Half of their results lie in the gradients' memory.
# RUN: quipc inspect %t/deep.quip | FileCheck %s --check-prefix=DEEP --implicit-check-not=budget
# RUN: quipc inspect %t/deep.quip --html -o %t/deep.html
# RUN: %python %S/Inputs/check_page.py %t/deep.html | FileCheck %s --check-prefix=DEEP
# DEEP: layers.*.dense: 20 x f32[64, 32]
@case
def deep(g):
    return layers(g, [f"layers.{number}.dense" for number in range(40)])
