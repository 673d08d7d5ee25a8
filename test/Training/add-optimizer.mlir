// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-add-optimizer -o %t.added
// RUN: quipc-opt %t.added --split-input-file --quip-simplify -o %t
// RUN: FileCheck %s --check-prefix=LAYOUT --implicit-check-not=quip.optimizer < %t
// RUN: FileCheck %s --implicit-check-not=quip.min < %t
// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-add-optimizer=clip-grad-norm=3 --quip-simplify \
// RUN:   | FileCheck %s --check-prefix=CLIP
// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-add-optimizer=skip-nonfinite=false --quip-simplify \
// RUN:   | FileCheck %s --check-prefix=NO-SKIP

// Each group has a row of named numbers. The largest norm is one only where there is clipping.
// LAYOUT-DAG: columns = ["lr", "weight_decay", "beta1", "beta2", "eps"], initial = array<f64: 5.000000e-01, {{(0.000000e\+00, ){4}2}}.500000e-01, 1.250000e-01,
module attributes {quip.optimizer = #quip.optimizer<kind = "adamw", groups = [
    <parameters = [@a, @b], options = {lr = 0.5}>,
    <parameters = [@half], options = {lr = 0.25, weight_decay = 0.125, amsgrad = true}>]>} {
  // Alike parameters lie side by side, aligned. Each has a step count, as in PyTorch.
  // LAYOUT-DAG: quip.state @a parameter {slab = @parameter_slab0.internal
  // LAYOUT-DAG: quip.state @b parameter {slab = @parameter_slab0.internal, start = 256
  // LAYOUT-DAG: quip.state @b.gradient gradient {label = "b", slab = @gradient_slab0.internal, start = 256
  // LAYOUT-DAG: quip.state @{{.*}} optimizer_state {label = "b", slab = @second_moment_slab0.internal, slot = "second_moment", start = 256
  // LAYOUT-DAG: quip.state @{{.*}} optimizer_state {label = "b", scalars, slab = @step_count_slab0.internal, slot = "step_count", start = 1
  // LAYOUT-DAG: quip.state @parameter_slab0.internal {{.*}} : tensor<384xf32>
  // LAYOUT-DAG: quip.state @half.master master {{.*}} : tensor<2xf32>
  // LAYOUT-DAG: quip.state @{{.*}} optimizer_state {label = "half", {{.*}} slot = "max_second_moment"}
  quip.state @a parameter : tensor<130xf32>
  quip.state @b parameter : tensor<2xf32>
  quip.state @half parameter : tensor<2xbf16>
  quip.state @outside parameter : tensor<2xf32>
  quip.state @a.gradient gradient {label = "a"} : tensor<130xf32>
  quip.state @b.gradient gradient {label = "b"} : tensor<2xf32>
  quip.state @half.gradient gradient {label = "half"} : tensor<2xf32>
  quip.state @outside.gradient gradient {label = "outside"} : tensor<2xf32>
  quip.state @mean buffer : tensor<2xf32>
  quip.state @staged internal {commits_to = @mean} : tensor<2xf32>
  quip.state @fault index_fault : tensor<i64>
  quip.state @loss loss : tensor<f64>

  // CHECK: quip.program "refresh" [@round_parameters, @widen_parameters]
  // CHECK: quip.program "step" [@train, @update]
  // CHECK: quip.program "gradients" [@train]
  quip.program "refresh" []
  quip.program "step" [@train]
  quip.program "gradients" [@train]

  // CHECK-LABEL: func.func @train
  // CHECK-NOT: quip.read @a :
  // CHECK: quip.read @a.working_copy
  // CHECK: quip.read @b.working_copy
  func.func @train() attributes {quip.per_micro_batch} {
    %a = quip.read @a : tensor<130xf32>
    %b = quip.read @b : tensor<2xf32>
    %0 = quip.convert %a : tensor<130xf32> -> tensor<130xbf16>
    %1 = quip.convert %b : tensor<2xf32> -> tensor<2xbf16>
    %2 = quip.concat %0, %1 dim 0 : tensor<130xbf16>, tensor<2xbf16> -> tensor<132xbf16>
    %3 = quip.convert %2 : tensor<132xbf16> -> tensor<132xf64>
    %4 = quip.reduce sum %3 [0] : tensor<132xf64> -> tensor<1xf64>
    %5 = quip.reshape %4 : tensor<1xf64> -> tensor<f64>
    quip.write @loss, %5 : tensor<f64>
    return
  }

  // CHECK-LABEL: func.func @round_parameters
  // CHECK: quip.write @working_copy_slab0
  // CHECK: quip.program "round_parameters" [@round_parameters]
  // CHECK-LABEL: func.func @widen_parameters
  // CHECK: %[[MASTER:.*]] = quip.read @master_slab0
  // CHECK: %[[UNSET:.*]] = quip.compare eq
  // CHECK: quip.select %[[UNSET]], %{{.*}}, %[[MASTER]]

  // The norm covers every gradient. Each write is gated, but for the status and the random counter.
  // CHECK-LABEL: func.func @update() {
  // CHECK: quip.read @gradient_slab0
  // CHECK: quip.read @gradient_slab1
  // CHECK: quip.read @gradient_slab2
  // CHECK: quip.read @loss
  // CHECK: quip.read @fault
  // CHECK: %[[NORM:.*]] = quip.sqrt
  // CHECK: %[[APPLIES:.*]] = quip.and
  // CHECK: quip.write @grad_norm, %[[NORM]]
  // CHECK: %[[SKIPPED:.*]] = quip.xor %[[APPLIES]]
  // CHECK: quip.write @skipped, %[[SKIPPED]]
  // CHECK: quip.write @random_state
  // CHECK: quip.read @hyperparameters
  // CHECK: %[[OLD_WEIGHTS:.*]] = quip.read @parameter_slab0
  // CHECK: %[[OLD_FIRST:.*]] = quip.read @first_moment_slab0
  // CHECK: %[[OLD_SECOND:.*]] = quip.read @second_moment_slab0
  // CHECK: %[[SCALAR:.*]] = quip.reshape %[[APPLIES]]
  // CHECK: %[[GATE:.*]] = quip.broadcast %[[SCALAR]]
  // CHECK: %[[FIRST:.*]] = quip.select %[[GATE]], %{{.*}}, %[[OLD_FIRST]]
  // CHECK: quip.write @first_moment_slab0.internal, %[[FIRST]]
  // CHECK: %[[SECOND:.*]] = quip.select %[[GATE]], %{{.*}}, %[[OLD_SECOND]]
  // CHECK: quip.write @second_moment_slab0.internal, %[[SECOND]]
  // CHECK: %[[WEIGHTS:.*]] = quip.select %[[GATE]], %{{.*}}, %[[OLD_WEIGHTS]]
  // CHECK: quip.write @parameter_slab0.internal, %[[WEIGHTS]]
  // CHECK: %[[ROUNDED:.*]] = quip.convert %[[WEIGHTS]]
  // CHECK: quip.write @working_copy_slab0.internal, %[[ROUNDED]]
  // CHECK: quip.convert %[[APPLIES]] : tensor<i1> -> tensor<f32>
  // CHECK: quip.write @step_count_slab0
  // CHECK: %[[MASTER:.*]] = quip.read @master_slab0
  // CHECK: %[[CURRENT:.*]] = quip.compare eq
  // CHECK: quip.select %[[CURRENT]], %[[MASTER]]
  // CHECK: quip.slice %{{.*}} dim 0 from 1 step 1 : tensor<2x5xf64>
  // CHECK: quip.write @max_second_moment_slab0
  // CHECK: quip.write @master_slab0
  // CHECK: quip.write @parameter_slab1
  // CHECK-NOT: quip.write @parameter_slab2
  // CHECK: %[[STAGED:.*]] = quip.read @staged
  // CHECK: %[[MEAN:.*]] = quip.select %{{.*}}, %[[STAGED]],
  // CHECK: quip.write @mean, %[[MEAN]]

  // The limit is read at run time, and the norm is reported before clipping.
  // CLIP-LABEL: func.func @update
  // CLIP: %[[NORM:.*]] = quip.sqrt
  // CLIP: quip.write @grad_norm, %[[NORM]]
  // CLIP: quip.slice %{{.*}} dim 1 from 5
  // CLIP: quip.min
  // CLIP: quip.write @gradient_slab2
  // CLIP: "eps", "max_grad_norm"], initial = array<f64: 5.000000e-01, {{(0.000000e\+00, ){4}3}}.000000e+00, 2.500000e-01,

  // A bad index still stops the update.
  // NO-SKIP-LABEL: func.func @update
  // NO-SKIP-NOT: quip.read @loss
  // NO-SKIP: quip.read @fault
  // NO-SKIP-NOT: quip.read @loss
  // NO-SKIP: quip.select
}

// -----

// A tensor outside the model keeps its memory, and its gradient is not part of the norm.
// CHECK: quip.state @critic frozen : tensor<2xf32>
// CHECK-LABEL: func.func @update() {
// CHECK-NOT: @critic
// CLIP-LABEL: func.func @update
// CLIP-NOT: @critic
module attributes {quip.optimizer = #quip.optimizer<kind = "sgd", groups = [<parameters = [@own], options = {}>]>} {
  quip.state @own parameter : tensor<2xf32>
  quip.state @critic parameter {outside} : tensor<2xf32>
  quip.state @critic.gradient gradient {label = "critic"} : tensor<2xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    return
  }
}

// -----

// expected-error @below {{the module has no known quip.optimizer}}
module {}

// -----

// expected-error @below {{the module has no known quip.optimizer}}
module attributes {quip.optimizer = #quip.optimizer<kind = "lion">} {}
