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

!v = memref<4xf32>
!m = memref<1x2x2xf32, strided<[0, 1, 2]>>
func.func @commands() {
  // CHECK: qexec.buffer 16 in 2 at 256 per_micro_batch
  %b = qexec.buffer 16 in 2 at 256 per_micro_batch
  %v = qexec.view %b : !v
  %m = qexec.view %b : !m
  // CHECK: %[[FIRST:.*]] = qexec.launch @k ins({{.*}}) outs({{.*}})
  %first = qexec.launch @k ins(%v : !v) outs(%v : !v)
  // CHECK: %[[SECOND:.*]] = qexec.matmul{{.*}} plus({{.*}}) outs({{.*}}) after(%[[FIRST]])
  %second = qexec.matmul(%m : !m, %m : !m) plus(%m : !m) outs(%m : !m) workspace(%v : !v) after(%first)
  // CHECK: qexec.attention {{.*}} bias({{.*}}) seed({{.*}}) after(%[[FIRST]], %[[SECOND]]) {causal
  %third = qexec.attention ins(%v, %v, %v : !v, !v, !v) bias(%v : !v) seed(%v : !v) outs(%v, %v : !v, !v)
      workspace(%v : !v) after(%first, %second) {causal, dropout = 0.5, scale = 1.0}
  return
}
