// RUN: quipc-opt %s --quip-partition=devices=2 | FileCheck %s
// RUN: quipc-opt %s --quip-partition='devices=2 placement=head=0' | FileCheck %s --check-prefix=BACK
// RUN: quipc-opt %s --quip-partition='devices=2 placement=layers.0=1' | FileCheck %s --check-prefix=EARLY
// RUN: quipc-opt %s --quip-partition | FileCheck %s --check-prefix=ONE --implicit-check-not=transfer

// DEFINE: %{refuses} = 2>&1 | FileCheck %s --check-prefix=ERROR -DWHY
// ERROR: error: [[WHY]]
// RUN: not quipc-opt %s --quip-partition=devices=5 %{refuses}="the model cannot be cut into 5 stages"
// RUN: not quipc-opt %s --quip-partition='devices=2 placement=layers=0,head=0' %{refuses}="the placement leaves device 1 with nothing to run"
// RUN: not quipc-opt %s --quip-partition='devices=2 placement=layer=1' %{refuses}="the placement names layer, but no module of that name"
// RUN: not quipc-opt %s --quip-partition='devices=2 placement=head=1,head=0' %{refuses}="the placement names head twice"
// RUN: not quipc-opt %s --quip-partition='devices=2 placement=head=2' %{refuses}='the placement "head=2" needs a module and a device from 0 to 1'
// RUN: not quipc-opt %s --quip-partition='devices=2 budgets=1' %{refuses}="partitioning needs @train, and no budgets or one for each device"

// CHECK: quip.stages = [#quip.stage<device = 0, modules = ["embed", "layers.0"]>,
// CHECK-SAME: #quip.stage<device = 1, modules = ["layers.1", "head"]>]
// BACK: quip.stages = [#quip.stage<device = 0{{[^>]*}}>, #quip.stage<device = 1{{[^>]*}}>, #quip.stage<device = 0{{[^>]*}}>]
// BACK-NOT: replica_of
// EARLY: quip.stages = [#quip.stage<device = 0, modules = ["embed"]>, #quip.stage<device = 1, modules = ["layers", "head"]>]
// ONE: quip.stages = [#quip.stage<device = 0, modules = ["embed", "layers", "head"]>]
!t = tensor<8192x8192xf32>
quip.state @x input : !t
// CHECK: quip.state @tied parameter {device = 0
// CHECK: quip.state @first parameter {device = 0
// CHECK: quip.state @second parameter {device = 1
quip.state @tied parameter : !t
quip.state @first parameter : !t
quip.state @second parameter : !t
// CHECK: quip.state @loss loss {device = 1
quip.state @loss loss : tensor<1x1xf32>

// The mask needs no weight, so each stage computes it. The embedding skips a layer, and the penalty is
// computed where its weight is.
// CHECK-LABEL: func.func @train
// CHECK: %[[MASK:.*]] = quip.tanh
// CHECK: %[[EMBEDDED:.*]] = quip.matmul
// CHECK: %[[FIRST:.*]] = quip.matmul %[[EMBEDDED]]
// CHECK: %[[MASKED:.*]] = quip.mul %[[FIRST]], %[[MASK]]
// CHECK: %[[SENT:.*]] = quip.transfer %{{.*}} from 0 to 1
// CHECK: quip.mul %{{.*}}, %[[MASK]]
// CHECK: quip.transfer %[[EMBEDDED]] from 0 to 1
// CHECK: %[[PENALTY:.*]] = quip.reduce max
// CHECK: quip.transfer %[[PENALTY]] from 0 to 1 : tensor<1x1xf32>
// CHECK-NOT: quip.transfer
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : !t
  %tied = quip.read @tied : !t
  %first = quip.read @first : !t
  %second = quip.read @second : !t
  %mask = quip.tanh %x : !t
  %0 = quip.matmul %x, %tied : (!t, !t) -> !t loc("embed")
  %1 = quip.matmul %0, %first : (!t, !t) -> !t loc("layers.0")
  %2 = quip.mul %1, %mask : !t loc("layers.0")
  %3 = quip.matmul %2, %second : (!t, !t) -> !t loc("layers.1")
  %4 = quip.mul %3, %mask : !t loc("layers.1")
  %5 = quip.add %4, %0 : !t
  %6 = quip.matmul %5, %tied : (!t, !t) -> !t loc("head")
  %7 = quip.reduce sum %6 [0, 1] : !t -> tensor<1x1xf32>
  %penalty = quip.reduce max %first [0, 1] : !t -> tensor<1x1xf32>
  %8 = quip.add %7, %penalty : tensor<1x1xf32>
  quip.write @loss, %8 : tensor<1x1xf32>
  return
}

// Another function finds the weights where training has put them.
// CHECK-LABEL: func.func @eval
// CHECK: %[[WEIGHT:.*]] = quip.read @first
// CHECK: %[[LATE:.*]] = quip.matmul
// CHECK: %[[FETCHED:.*]] = quip.transfer %[[WEIGHT]] from 0 to 1
// CHECK: quip.matmul %{{.*}}, %[[FETCHED]]
func.func @eval() attributes {quip.per_micro_batch} {
  %x = quip.read @x : !t
  %first = quip.read @first : !t
  %second = quip.read @second : !t
  %0 = quip.matmul %x, %second : (!t, !t) -> !t loc("layers.1")
  %1 = quip.matmul %0, %first : (!t, !t) -> !t loc("layers.0")
  %2 = quip.reduce sum %1 [0, 1] : !t -> tensor<1x1xf32>
  quip.write @loss, %2 : tensor<1x1xf32>
  return
}

// CHECK: quip.state @tied_0 parameter {device = 1 : si64, label = "tied", replica_of = @tied}
