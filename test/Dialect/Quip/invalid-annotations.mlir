// RUN: quipc-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{has the unknown annotation quip.card}}
module attributes {quip.card = "H100"} {}

// -----

// expected-error @below {{has the unknown annotation qexec.ranks}}
module attributes {qexec.ranks = 2} {}

// -----

// expected-error @below {{has the unknown annotation quip.shared}}
quip.state @x input {quip.shared} : tensor<f32>

// -----

// expected-error @below {{cannot have quip.per_micro_batch}}
module attributes {quip.per_micro_batch} {}

// -----

// expected-error @below {{cannot have quip.schedule}}
module attributes {quip.schedule = []} {}

// -----

// expected-error @below {{cannot have quip.ranks}}
func.func private @f() attributes {quip.ranks = 2}

// -----

// expected-error @below {{cannot have qexec.arena_bytes}}
func.func private @f() attributes {qexec.arena_bytes = 256}

// -----

// expected-error @below {{has a value of another type for quip.precision}}
module attributes {quip.precision = "bf16"} {}

// -----

// expected-error @below {{has a value of another type for quip.accumulate}}
module attributes {quip.accumulate = #quip.precision<bf16>} {}

// -----

// expected-error @below {{has a value of another type for quip.micro_batches}}
module attributes {quip.micro_batches = 2.0} {}

// -----

// expected-error @below {{has a value of another type for quip.per_micro_batch}}
func.func private @f() attributes {quip.per_micro_batch = false}

// -----

// expected-error @below {{has a value of another type for quip.stages}}
module attributes {quip.stages = #quip.stage<device = 0>} {}

// -----

// expected-error @below {{has a value of another type for quip.stages}}
module attributes {quip.stages = [#quip.stage<device = 0>, 1]} {}

// -----

// expected-error @below {{the GPU 'A1000' is not known}}
module attributes {quip.target = #quip.target<card = "A1000">} {}

// -----

// expected-error @below {{the GPU 'sm_75' is not known}}
module attributes {quip.target = #quip.target<card = "sm_75">} {}

// -----

// expected-error @below {{with exactly 2 elements}}
quip.state @fault index_fault {index_range = array<i64: 4>} : tensor<i64>
