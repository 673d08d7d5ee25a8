// Every optional part of the syntax survives printing and parsing.
// RUN: quipc-opt %s | quipc-opt --mlir-print-local-scope | FileCheck %s

// CHECK: qexec.kernel @k rows 4 columns 2 chunk 2 attributes {wide_indices}
qexec.kernel @k rows 4 columns 2 chunk 2 attributes {wide_indices} {
^bb0(%row: index, %column: index, %band: index, %in: memref<4xf32>, %out: memref<4xf32>):
  %data = qexec.position affine_map<(i) -> (i * 3)>(%row)
  // CHECK: %[[AT:.*]] = qexec.clamp %{{.*}} to 4
  %at = qexec.clamp %data to 4
  // CHECK: %[[GUARD:.*]] = qexec.below 1, affine_map<(d0) -> (d0)>
  %guard = qexec.below 1, affine_map<(i) -> (i)>(%column)
  // CHECK: qexec.load %{{.*}}(%[[AT]])] if %[[GUARD]]
  %x = qexec.load %in[affine_map<(i) -> (i)>(%at)] if %guard : memref<4xf32>
  // CHECK: qexec.reduce column max
  %most = qexec.reduce column max %x : f32
  // CHECK: qexec.store column
  qexec.store column %most, %out : memref<4xf32>
  // CHECK: qexec.accumulate {{.*}} {ordered}
  qexec.accumulate %x, %out[affine_map<(i) -> (i)>(%at)] {ordered} : memref<4xf32>
}

// CHECK: qexec.external_kernel @plain "entry" blocks 1 threads 32 {resident_cluster = 0 : si64, shared_bytes = 0 : si64, source = ""}
qexec.external_kernel @plain "entry" blocks 1 threads 32 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
// CHECK: qexec.external_kernel @tuned "other" blocks 4 threads 384 {awaits_producers, contracts,
// CHECK-SAME: resident_cluster = 2 : si64, shared_bytes = 1024 : si64, source = "#include \22Prelude.h\22\0A", specific}
qexec.external_kernel @tuned "other" blocks 4 threads 384 {specific, awaits_producers, contracts,
    source = "#include \"Prelude.h\"\n", shared_bytes = 1024 : si64, resident_cluster = 2 : si64}

// CHECK-LABEL: @buffers
func.func @buffers() {
  // CHECK-NEXT: qexec.buffer 16 in 2 at 256 per_micro_batch{{$}}
  %0 = qexec.buffer 16 in 2 at 256 per_micro_batch
  // CHECK-NEXT: qexec.buffer 16 in 0 at 0 borrows{{$}}
  %1 = qexec.buffer 16 in 0 at 0 borrows
  // CHECK-NEXT: qexec.buffer 16{{$}}
  %2 = qexec.buffer 16 on device
  // CHECK-NEXT: qexec.buffer 16 on host{{$}}
  %3 = qexec.buffer 16 on host
  // CHECK-NEXT: qexec.buffer 16 on host in 5 at 512{{$}}
  %4 = qexec.buffer 16 on host in 5 at 512
  return
}

!v = memref<4xf32>
!m = memref<2x2xf32, strided<[1, 2]>>
!t = tensor<2x2xf32>
// CHECK-LABEL: @commands
func.func @commands() {
  %b = qexec.buffer 16
  %v = qexec.view %b : !v
  %m = qexec.view %b : !m
  // CHECK: %[[FIRST:.*]] = qexec.launch @k ins({{.*}}) outs({{.*}})
  %first = qexec.launch @k ins(%v : !v) outs(%v : !v)
  // CHECK-NEXT: %[[SECOND:.*]] = qexec.call ins({{.*}}) outs({{.*}}) workspace({{.*}}) after(%[[FIRST]]) {
  // CHECK: quip.matmul %arg0, %arg1 plus %arg2
  // CHECK-NEXT: } epilogue {
  // CHECK-NEXT: qexec.launch @k
  %second = qexec.call ins(%m, %m, %m : !m, !m, !m) outs(%m : !m) workspace(%v : !v) after(%first) {
  ^bb0(%lhs: !t, %rhs: !t, %addend: !t):
    %0 = quip.matmul %lhs, %rhs plus %addend : (!t, !t, !t) -> !t
  } epilogue {
    %0 = qexec.launch @k ins(%v : !v) outs(%v : !v)
  }
  // CHECK: qexec.choice timed after(%[[FIRST]], %[[SECOND]]) {
  // CHECK-NEXT: qexec.call "blas" ins
  // CHECK-NOT: epilogue
  // CHECK: qexec.launch @k
  // CHECK-NEXT: }, {
  // CHECK-NEXT: qexec.launch @tuned {{.*}} {arguments = #qexec.arguments<bytes = dense<0> : vector<136xi8>, fields = [
  // CHECK-SAME: #qexec.tensor_map<data = <at = 0, operand = 0, offset = 0>, element_bytes = 4, swizzle_bytes = 128,
  // CHECK-SAME: extents = [2, 2], strides = [16], box = [64, 8]>,
  // CHECK-SAME: #qexec.pointer<at = 128, operand = 1, offset = 4>], passed = [1]>,
  // CHECK-SAME: work = #qexec.work<op = "quip.matmul", kind = "matmul", name = "small", bytes = 48, flops = 16, element = f32, nanoseconds = 3000>}
  %third = qexec.choice timed after(%first, %second) {
    %0 = qexec.call "blas" ins(%m, %m : !m, !m) outs(%m : !m) workspace(%v : !v) {
    ^bb0(%lhs: !t, %rhs: !t):
      %1 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
    }
    %1 = qexec.launch @k ins(%v : !v) outs(%v : !v)
  }, {
    %0 = qexec.launch @tuned ins(%m : !m) outs(%v : !v) {
      arguments = #qexec.arguments<bytes = dense<0> : vector<136xi8>, fields = [
        #qexec.tensor_map<data = <at = 0, operand = 0, offset = 0>, element_bytes = 4, swizzle_bytes = 128,
                          extents = [2, 2], strides = [16], box = [64, 8]>,
        #qexec.pointer<at = 128, operand = 1, offset = 4>], passed = [1]>,
      work = #qexec.work<op = "quip.matmul", kind = "matmul", name = "small", bytes = 48, flops = 16, element = f32, nanoseconds = 3000>}
  }
  // CHECK: qexec.choice {
  // CHECK-NEXT: qexec.launch @plain outs({{.*}}){{$}}
  %fourth = qexec.choice {
    %0 = qexec.launch @plain outs(%v : !v)
  }
  return
}
