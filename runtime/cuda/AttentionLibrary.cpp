#include "cuda/AttentionLibrary.h"

#include "quipc/Format/Layout.h"

namespace quipc::runtime::cuda {
namespace {

constexpr size_t operandAlignment = 16;

PortLayout denseLayout(std::vector<int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis-- > 0;)
    strides[axis] = strides[axis + 1] * shape[axis + 1];
  return {std::move(shape), std::move(strides)};
}

/// Reorders a [batch, length, heads, size] view.
PortLayout headLayout(const fb::ViewT &view) {
  PortLayout layout{view.shape, view.strides};
  layout.strides[3] = 1;
  // cuDNN also checks the strides of axes with one element.
  for (size_t axis = 3; axis-- > 0;)
    if (layout.shape[axis] == 1)
      layout.strides[axis] = layout.strides[axis + 1] * layout.shape[axis + 1];
  std::swap(layout.shape[1], layout.shape[2]);
  std::swap(layout.strides[1], layout.strides[2]);
  return layout;
}

/// The backward pass scores the keys that fill up its last tile as 0. Where the
/// real scores are far below that, their weights overflow and the query's
/// gradient is NaN, unless a mask hides those keys.
bool needsPaddingMask(const fb::AttentionT &attention) {
  constexpr int64_t keysPerTile = 128;
  int64_t queries = attention.query->shape[1], keys = attention.key->shape[1];
  return attention.grad_output && keys % keysPerTile != 0 &&
         !(attention.causal && queries <= keys);
}

/// One command's problem, and where its operands are.
struct Call {
  AttentionProblem problem;
  std::unordered_map<int64_t, void *> addresses;

  void bind(Port port, PortLayout layout, void *address) {
    problem.ports[port] = std::move(layout);
    addresses[static_cast<int64_t>(port)] = address;
  }

  void bindHeads(Port port, const Image &image, const fb::ViewT &view) {
    PortLayout layout = headLayout(view);
    auto bits = reinterpret_cast<uintptr_t>(image.address(view));
    for (size_t axis = 0; axis < 3; ++axis)
      bits |= layout.strides[axis] * fb::elementBytes(view.dtype);
    // cuDNN never sees the pointer before its kernel faults on it.
    if (bits % operandAlignment != 0)
      throw Error(QUIPC_INVALID_ARTIFACT, "cuDNN needs every head aligned to ",
                  operandAlignment, " bytes, which a view at offset ",
                  view.region->offset(), " with strides ",
                  fb::listText(view.strides), " is not");
    bind(port, std::move(layout), image.address(view));
  }
};

} // namespace

void *AttentionLibrary::constant(const std::vector<int32_t> &values) {
  Memory &held = constants[values];
  if (!held) {
    size_t bytes = values.size() * sizeof(int32_t);
    Memory memory = allocateOnDevice(bytes);
    copyAndWait(memory.get(), values.data(), bytes, setupStream);
    held = std::move(memory);
  }
  return held.get();
}

std::shared_future<CudnnGraph>
AttentionLibrary::planFor(const AttentionProblem &problem) {
  std::shared_future<CudnnGraph> &plan = plans[problem];
  if (!plan.valid())
    plan = std::async(std::launch::async, [problem, device = device] {
      check(cudaSetDevice(device), "use cuda:", device);
      // A handle serves one thread at a time.
      return CudnnGraph(Cudnn().start(), problem);
    });
  return plan;
}

void AttentionLibrary::waitForPlans() const {
  for (const auto &[problem, plan] : plans)
    plan.wait();
}

Enqueue AttentionLibrary::prepare(const Image &image,
                                  const fb::AttentionT &attention) {
  cudnn.start();

  Call call{{{},
             attention.query->dtype == fb::DType::BF16,
             attention.causal,
             image.artifact->deterministic,
             attention.scale,
             attention.dropout,
             attention.workspace->bytes()},
            {}};
  int64_t batches = attention.query->shape[0],
          heads = attention.query->shape[2];
  int64_t queries = attention.query->shape[1], keys = attention.key->shape[1];
  call.bindHeads(Port::Query, image, *attention.query);
  call.bindHeads(Port::Key, image, *attention.key);
  call.bindHeads(Port::Value, image, *attention.value);
  call.bindHeads(Port::Output, image, *attention.output);
  call.bind(Port::Stats, denseLayout({batches, heads, queries, 1}),
            image.address(*attention.stats));
  if (attention.bias)
    call.bind(Port::Bias, denseLayout(attention.bias->shape),
              image.address(*attention.bias));
  if (attention.dropout != 0) {
    PortLayout scalar = denseLayout({1, 1, 1, 1});
    call.bind(Port::Seed, scalar, image.address(*attention.seed));
    // An i64 zero: the seed alone tells masks apart.
    call.bind(Port::Offset, scalar, constant({0, 0}));
  }
  if (attention.grad_output) {
    call.bindHeads(Port::GradOutput, image, *attention.grad_output);
    call.bindHeads(Port::GradQuery, image, *attention.grad_query);
    call.bindHeads(Port::GradKey, image, *attention.grad_key);
    call.bindHeads(Port::GradValue, image, *attention.grad_value);
  }
  if (needsPaddingMask(attention)) {
    auto lengths = [&](int64_t length) {
      return constant(std::vector(batches, static_cast<int32_t>(length)));
    };
    PortLayout perBatch = denseLayout({batches, 1, 1, 1});
    call.bind(Port::QueryLengths, perBatch, lengths(queries));
    call.bind(Port::KeyLengths, perBatch, lengths(keys));
  }

  return
      [this, plan = planFor(call.problem),
       addresses = std::move(call.addresses),
       workspace = image.address(*attention.workspace)](cudaStream_t stream) {
        plan.get().enqueue(cudnn.on(stream), addresses, workspace);
      };
}

} // namespace quipc::runtime::cuda
