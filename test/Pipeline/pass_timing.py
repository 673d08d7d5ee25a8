# Each pass that runs has a row under its own name, although several pass managers run them.
# RUN: %python %s %t
# DEFINE: %{passes} = 2>&1 | grep -oE "[A-Za-z]+Pass\b" | sort -u
# RUN: quipc compile %t/tiny.pt2 --emit=mlir -o %t/out --mlir-print-ir-before-all %{passes} > %t/ran
# RUN: grep -q DifferentiatePass %t/ran
# RUN: quipc compile %t/tiny.pt2 --emit=mlir -o %t/out --mlir-timing %{passes} | diff - %t/ran

from archive import case


@case
def tiny(g):
    return g.archive(g.parameter("w", "2xf32"))
