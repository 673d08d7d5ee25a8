# The shim notices each kind of fault that it is there for.

# RUN: %python %s %t
# DEFINE: %{run} = %shim %t/sums.pt2 --only '^row.*_3x200$'
# RUN: %{run} | FileCheck %s --check-prefix=INTACT
# INTACT: row 3x200 lanes=4 width=64 height=4 {{.*}} ok

# RUN: not %{run} --plant 'row * 200' 'row * 196' | FileCheck %s --check-prefix=WRONG
# RUN: not %{run} --plant '__syncthreads();' '' | FileCheck %s --check-prefix=WRONG
# WRONG: FAILED: p1[{{[0-2]}}] is {{.+}}, but {{.+}} on the CPU

# RUN: not %{run} --plant 'x == 0' 'x == 0 && row != 1' | FileCheck %s --check-prefix=UNWRITTEN
# UNWRITTEN: FAILED: p1[1] is {{-?}}nan

# RUN: not %{run} --plant 'first < 200' 'first <= 200' 2>&1 | FileCheck %s --check-prefix=BEYOND
# BEYOND: AddressSanitizer: heap-buffer-overflow

# RUN: not %{run} --plant 'row * 200' 'row * 199' | FileCheck %s --check-prefix=MISALIGNED
# MISALIGNED: FAILED in block 0: misaligned address

# RUN: not %{run} --plant '__syncthreads();' 'if (threadIdx.x < 192) __syncthreads();' \
# RUN:   | FileCheck %s --check-prefix=BARRIER
# BARRIER: not all threads of a block reach a barrier

# RUN: not %{run} --plant 'distance > 0' 'distance > int(threadIdx.x % 2)' | FileCheck %s --check-prefix=SHUFFLE
# SHUFFLE: not all threads of a warp reach a shuffle

from archive import case
from kernels import finish, keep, reduce


@case
def sums(g):
    keep(g, reduce(g, "sum.dim_IntList", g.input("3x200xf32"), 1))
    return finish(g)
