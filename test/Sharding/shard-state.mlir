// RUN: quipc-opt %s --quip-shard-state | FileCheck %s --check-prefixes=CHECK,WEIGHTS
// RUN: sed 's/sharding<weights>/sharding<gradients>/' %s | quipc-opt --quip-shard-state \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GRADIENTS --implicit-check-not=all_gather
// RUN: sed 's/sharding<weights>/sharding<optimizer>/' %s | quipc-opt --quip-shard-state \
// RUN:   | FileCheck %s --check-prefixes=CHECK,OPTIMIZER --implicit-check-not=reduce_scatter

!w = tensor<10x6xf32>
!h = tensor<10x6xbf16>
module attributes {quip.ranks = 2 : i64, quip.sharding = #quip.sharding<weights>,
    quip.optimizer = #quip.optimizer<kind = "sgd", groups = [<parameters = [@w, @small], options = {lr = 0.1}>]>} {
  // WEIGHTS: quip.state @w parameter {whole = tensor<10x6xf32>} : tensor<32xf32>
  // GRADIENTS: quip.state @w parameter : tensor<10x6xf32>
  quip.state @w parameter : !w
  // CHECK: quip.state @small parameter : tensor<2xf32>
  quip.state @small parameter : tensor<2xf32>
  // CHECK: quip.state @unheld parameter : tensor<10x6xf32>
  quip.state @unheld parameter : !w
  // WEIGHTS: quip.state @base frozen {whole = tensor<10x6xf32>} : tensor<32xf32>
  quip.state @base frozen : !w
  // CHECK: quip.state @table frozen {stays_whole} : tensor<10x6xf32>
  quip.state @table frozen {stays_whole} : !w
  // CHECK: quip.state @g gradient {label = "w", whole = tensor<10x6xf32>} : tensor<32xf32>
  quip.state @g gradient {label = "w"} : !w
  quip.state @scale input : tensor<1x1xf32>
  quip.state @out internal : !h

  // CHECK-LABEL: func.func @train
  func.func @train() {
    // WEIGHTS: %[[OWN:.*]] = quip.convert %{{.*}} : tensor<32xf32> -> tensor<32xbf16>
    // WEIGHTS-NEXT: quip.all_gather %[[OWN]] : tensor<32xbf16> -> tensor<10x6xbf16>
    %w = quip.read @w : !w
    %half = quip.convert %w : !w -> !h
    // CHECK: quip.exp
    // GRADIENTS: quip.concat {{.*}} -> tensor<64xf32>
    // GRADIENTS-NEXT: quip.reduce_scatter {{.*}} : tensor<64xf32> -> tensor<32xf32>
    %gradient = quip.exp %half : !h
    // The scale differs by rank, so each must multiply the whole weight.
    // WEIGHTS: %[[BASE:.*]] = quip.all_gather %{{.*}} : tensor<32xf32> -> tensor<10x6xf32>
    // WEIGHTS: quip.mul %[[BASE]]
    %base = quip.read @base : !w
    %scale = quip.read @scale : tensor<1x1xf32>
    %scales = quip.broadcast %scale : tensor<1x1xf32> -> !w
    %scaled = quip.mul %base, %scales : !w
    %rounded = quip.convert %scaled : !w -> !h
    %out = quip.add %rounded, %gradient : !h
    quip.write @out, %out : !h
    %wide = quip.convert %gradient : !h -> !w
    // GRADIENTS: quip.write @g, %{{.*}} combine sum : tensor<32xf32>
    // OPTIMIZER: quip.write @w.term.internal, %{{.*}} combine sum : tensor<10x6xf32>
    quip.write @g, %wide combine sum : !w
    return
  }
  // OPTIMIZER: quip.state @w.term.internal internal {{.*}}sums_into = @g} : tensor<10x6xf32>
}
