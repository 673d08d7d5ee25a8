# RUN: rm -rf %t && %python %s %t
# DEFINE: %{gpu} = quipc compile %t/tiny.pt2 --ptx=false
# DEFINE: %{cpu} = quipc compile %t/tiny.pt2 --target=cpu

# RUN: not %{gpu} -o %t/none.quip --nvrtc=%t/absent.so 2>&1 | FileCheck %s --check-prefix=NO-NVRTC
# NO-NVRTC: error: cannot load NVRTC: {{.*}}absent.so{{.*}}. Pass its path with --nvrtc

# RUN: not %{gpu} -o %t/none.quip --nvrtc=libm.so.6 2>&1 | FileCheck %s --check-prefix=NOT-NVRTC
# NOT-NVRTC: error: 'libm.so.6' is not NVRTC

# RUN: c++ -shared -fPIC %t/exhausted.cpp -o %t/exhausted.so
# RUN: not %{gpu} -o %t/none.quip --nvrtc=%t/exhausted.so 2>&1 | FileCheck %s --check-prefix=EXHAUSTED
# EXHAUSTED: error: NVRTC cannot create a program: error 1

# RUN: not %{gpu} -o %t/none.quip --gpu-arch=81 2>&1 | FileCheck %s --check-prefix=ARCH
# ARCH: error: NVRTC failed on a generated kernel: {{.*}}--gpu-architecture

# RUN: env CXX=no-such-compiler not %{cpu} -o %t/none.quip 2>&1 | FileCheck %s --check-prefix=NO-CXX
# NO-CXX: error: the CPU target {{.*}} a C++ compiler, but 'no-such-compiler' was not found. Install one, or set CXX

# RUN: env CXX=%t/broken-compiler not %{cpu} -o %t/none.quip 2>&1 | FileCheck %s --check-prefix=BAD-CXX
# BAD-CXX: error: {{.*}}broken-compiler failed on the generated kernels: out of order

# RUN: env QUIPC_CACHE_DIR=%t/empty TMPDIR=%t/tiny.pt2 not %{cpu} -o %t/none.quip 2>&1 \
# RUN:   | FileCheck %s --check-prefix=NO-TEMP
# NO-TEMP: error: cannot create a temporary folder

# A file stands where the folder should be, which stops root too.
# RUN: env QUIPC_CACHE_DIR=%t/tiny.pt2/cache not %{cpu} -o %t/none.quip 2>&1 | FileCheck %s --check-prefix=NO-CACHE
# RUN: env QUIPC_CACHE_DIR=%t/tiny.pt2/cache not %{gpu} -o %t/none.quip 2>&1 | FileCheck %s --check-prefix=NO-CACHE
# NO-CACHE: error: cannot write to the kernel cache '{{.*}}tiny.pt2/cache': {{.+}}. Set QUIPC_CACHE_DIR

# RUN: not test -e %t/none.quip

# The second run is served by the cache. A damaged entry is built again, and replaced.
# DEFINE: %{counted} = env QUIPC_CACHE_DIR=%t/cache CXX=%t/counting-compiler %{cpu}
# RUN: %{counted} -o %t/first.quip && %{counted} -o %t/again.quip
# RUN: count 1 < %t/runs && cmp %t/first.quip %t/again.quip
# RUN: truncate --size=-1 %t/cache/* && %{counted} -o %t/again.quip
# RUN: count 2 < %t/runs && cmp %t/first.quip %t/again.quip
# RUN: truncate --size=0 %t/cache/* && %{counted} -o %t/again.quip && %{counted} -o %t/again.quip
# RUN: count 3 < %t/runs && cmp %t/first.quip %t/again.quip

# One architecture's code is never given for another's.
# RUN: env QUIPC_CACHE_DIR=%t/cache %{gpu} --gpu-arch=90 -o %t/sm_90.quip
# RUN: env QUIPC_CACHE_DIR=%t/cache %{gpu} --gpu-arch=80 -o %t/sm_80.quip
# RUN: grep -qa -e "-arch sm_90" %t/sm_90.quip && not grep -qa -e "-arch sm_90" %t/sm_80.quip

# Compiling leaves the GPU's driver alone.
# RUN: mkdir -p %t/driver && echo 'int cuInit(int flags) { __builtin_trap(); }' \
# RUN:   | cc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o %t/driver/libcuda.so.1 -
# RUN: env QUIPC_CACHE_DIR=%t/unused LD_PRELOAD=%t/driver/libcuda.so.1 %{gpu} -o %t/no_driver.quip

import sys
from pathlib import Path

from archive import case
from kernels import finish


@case
def tiny(g):
    return finish(g)


(Path(sys.argv[1]) / "exhausted.cpp").write_text(
    "".join(f'extern "C" int nvrtc{name}() {{ return 1; }}\n' for name in ("GetCUBIN", "Version", "CreateProgram"))
)
for name, script in {
    "broken-compiler": "echo out of order; exit 1",
    "counting-compiler": 'echo run >> "$(dirname "$0")/runs"; exec c++ "$@"',
}.items():
    path = Path(sys.argv[1]) / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
