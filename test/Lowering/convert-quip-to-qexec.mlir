// RUN: quipc-opt %s --mlir-print-local-scope --convert-quip-to-qexec \
// RUN:   | FileCheck %s --implicit-check-not=quip.read --implicit-check-not=quip.write --implicit-check-not=quip.fusion

!t = tensor<4x4xf32>
quip.state @x input {segment = 2 : si64, offset = 256 : si64} : !t
quip.state @y internal {segment = 1 : si64, offset = 0 : si64} : !t

// States keep their places, and the value between the two commands gets a temporary.
// CHECK-LABEL: func.func @both_kinds
// CHECK-NEXT: %[[X:.*]] = qexec.buffer 64 in 2 at 256
// CHECK-NEXT: %[[BETWEEN:.*]] = qexec.buffer 64{{$}}
// CHECK-NEXT: %[[IN:.*]] = qexec.view %[[X]] : memref<16xf32>
// CHECK-NEXT: %[[OUT:.*]] = qexec.view %[[BETWEEN]] : memref<16xf32>
// CHECK-NEXT: qexec.launch @pointwise0_1x16 ins(%[[IN]] : {{.*}}) outs(%[[OUT]] :
// CHECK-NEXT: %[[Y:.*]] = qexec.buffer 64 in 1 at 0
// CHECK-NEXT: %[[LHS:.*]] = qexec.view %[[BETWEEN]] : memref<4x4xf32>
// CHECK-NEXT: %[[RHS:.*]] = qexec.view %[[X]] : memref<4x4xf32>
// CHECK-NEXT: %[[RESULT:.*]] = qexec.view %[[Y]] : memref<4x4xf32>
// CHECK: qexec.call ins(%[[LHS]], %[[RHS]] : {{.*}}) outs(%[[RESULT]] :
// CHECK: quip.matmul %arg0, %arg1
func.func @both_kinds() {
  %x = quip.read @x : !t
  %0 = quip.fusion(%x) rows 1 columns 16 chunk 1 [element] : (!t) -> !t {
  ^bb0(%input: !t):
    %1 = quip.exp %input : !t
    quip.yield %1 : !t
  }
  %y = quip.matmul %0, %x : (!t, !t) -> !t
  quip.write @y, %y : !t
  return
}

// CHECK-LABEL: qexec.kernel @pointwise0_1x16 rows 1 columns 16
// CHECK: %[[LOADED:.*]] = qexec.load %arg3[affine_map<(d0) -> (d0)>(%arg1)]
// CHECK-NEXT: %[[EXP:.*]] = math.exp %[[LOADED]]
// CHECK-NEXT: qexec.store element %[[EXP]], %arg4
