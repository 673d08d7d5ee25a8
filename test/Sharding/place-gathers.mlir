// RUN: quipc-opt %s --quip-place-gathers | FileCheck %s

!s = tensor<8xf32>
!t = tensor<4x4xf32>
module attributes {quip.ranks = 2 : i64} {
  quip.state @a frozen {whole = !t} : !s
  quip.state @b frozen {whole = !t} : !s
  quip.state @c frozen {whole = !t} : !s
  quip.state @x input : !t
  quip.state @receive internal {channel = 0 : si64, phase = 2 : si64} : !t
  quip.state @loss loss : !t

  // CHECK-LABEL: func.func @train
  // CHECK: quip.read @a
  // CHECK-NEXT: %[[A:.*]] = quip.all_gather
  // CHECK-NEXT: quip.read @b
  // CHECK-NEXT: %[[B:.*]] = quip.all_gather
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[A]]
  // CHECK-NEXT: quip.read @c
  // CHECK-NEXT: %[[C:.*]] = quip.all_gather
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[B]]
  // CHECK-NEXT: quip.read @a
  // CHECK-NEXT: %[[AGAIN:.*]] = quip.all_gather
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[C]]
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[AGAIN]]
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[AGAIN]]
  // No weight waits for another phase.
  // CHECK-NEXT: quip.read @receive
  // CHECK-NEXT: quip.read @a
  // CHECK-NEXT: %[[LAST:.*]] = quip.all_gather
  // CHECK-NEXT: quip.matmul %{{.*}}, %[[LAST]] plus
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : !t
    %as = quip.read @a : !s
    %bs = quip.read @b : !s
    %cs = quip.read @c : !s
    %a = quip.all_gather %as : !s -> !t
    %b = quip.all_gather %bs : !s -> !t
    %c = quip.all_gather %cs : !s -> !t
    %1 = quip.matmul %x, %a : (!t, !t) -> !t
    %2 = quip.matmul %1, %b : (!t, !t) -> !t
    %3 = quip.matmul %2, %c : (!t, !t) -> !t
    %4 = quip.matmul %3, %a : (!t, !t) -> !t
    %5 = quip.matmul %4, %a : (!t, !t) -> !t
    %6 = quip.read @receive {phase = 2 : si64} : !t
    %7 = quip.matmul %6, %a plus %5 : (!t, !t, !t) -> !t
    quip.write @loss, %7 : !t
    return
  }
}
