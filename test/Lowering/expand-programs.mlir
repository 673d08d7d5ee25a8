// RUN: quipc-opt %s --qexec-expand-programs \
// RUN:   | FileCheck %s --implicit-check-not=quip.program --implicit-check-not=func.func --implicit-check-not=qexec.buffer

module attributes {quip.micro_batches = 3} {
  // CHECK: quip.state @step_{{[0-9]+}} parameter {label = "step"}
  quip.state @step parameter : tensor<f32>

  func.func @train() attributes {quip.per_micro_batch} {
    %input = qexec.buffer 12 in 2 at 256 per_micro_batch
    %weights = qexec.buffer 4 in 0 at 0
    return
  }
  func.func @update() {
    %temporary = qexec.buffer 8
    return
  }

  // CHECK: func.func @refresh()
  quip.program "refresh" []

  // CHECK: func.func @step()
  // CHECK-NEXT: qexec.buffer 12 in 2 at 256{{$}}
  // CHECK-NEXT: qexec.buffer 4 in 0 at 0
  // CHECK-NEXT: qexec.buffer 12 in 2 at 268{{$}}
  // CHECK-NEXT: qexec.buffer 4 in 0 at 0
  // CHECK-NEXT: qexec.buffer 12 in 2 at 280{{$}}
  // CHECK-NEXT: qexec.buffer 4 in 0 at 0
  // CHECK-NEXT: qexec.buffer 8
  quip.program "step" [@train, @update]
}
