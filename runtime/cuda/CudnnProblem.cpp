#include "cuda/CudnnProblem.h"

#include "core/Error.h"
#include "quipc/Format/Layout.h"

namespace quipc::runtime::cuda {
namespace {

PortLayout denseLayout(std::vector<int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis-- > 0;)
    strides[axis] = strides[axis + 1] * shape[axis + 1];
  return {std::move(shape), std::move(strides)};
}

void bind(CudnnCall &call, Port port, const fb::ViewT &view,
          PortLayout layout) {
  call.problem.ports[port] = std::move(layout);
  call.views[port] = &view;
}

void bindConstant(CudnnCall &call, Port port, int64_t count,
                  std::vector<int32_t> words) {
  call.problem.ports[port] = denseLayout({count, 1, 1, 1});
  call.constants[port] = std::move(words);
}

/// Reorders a [batch, length, heads, size] view.
void bindHeads(CudnnCall &call, Port port, const fb::ViewT &view) {
  PortLayout layout{view.shape, view.strides};
  layout.strides[3] = 1;
  uint64_t bits = view.region->offset();
  for (size_t axis = 3; axis-- > 0;) {
    // cuDNN also checks the strides of axes with one element.
    if (layout.shape[axis] == 1)
      layout.strides[axis] = layout.strides[axis + 1] * layout.shape[axis + 1];
    bits |= layout.strides[axis] * fb::elementBytes(view.dtype);
  }
  // cuDNN never sees the pointer before its kernel faults on it.
  if (bits % PortLayout::fullAlignment != 0)
    throw Error(QUIPC_INVALID_ARTIFACT, "cuDNN needs every head aligned to ",
                PortLayout::fullAlignment, " bytes, which a view at offset ",
                view.region->offset(), " with strides ",
                fb::listText(view.strides), " is not");
  std::swap(layout.shape[1], layout.shape[2]);
  std::swap(layout.strides[1], layout.strides[2]);
  bind(call, port, view, std::move(layout));
}

/// Reorders a dense [batch, height, width, channels] view.
void bindPixels(CudnnCall &call, Port port, const fb::ViewT &view) {
  PortLayout layout = denseLayout(view.shape);
  for (std::vector<int64_t> *axes : {&layout.shape, &layout.strides})
    std::rotate(axes->begin() + 1, axes->end() - 1, axes->end());
  uint64_t bits = view.region->offset() | PortLayout::fullAlignment;
  layout.alignment = static_cast<int64_t>(bits & -bits);
  bind(call, port, view, std::move(layout));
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

} // namespace

CudnnCall describeCall(const fb::AttentionT &attention, bool deterministic) {
  CudnnCall call{
      {AttentionOptions{attention.causal, attention.scale, attention.dropout},
       attention.query->dtype, deterministic, attention.workspace->bytes()},
      attention.workspace.get()};
  int64_t batches = attention.query->shape[0],
          heads = attention.query->shape[2];
  int64_t queries = attention.query->shape[1], keys = attention.key->shape[1];
  bindHeads(call, Port::Query, *attention.query);
  bindHeads(call, Port::Key, *attention.key);
  bindHeads(call, Port::Value, *attention.value);
  bindHeads(call, Port::Output, *attention.output);
  bind(call, Port::Stats, *attention.stats,
       denseLayout({batches, heads, queries, 1}));
  if (attention.bias)
    bind(call, Port::Bias, *attention.bias, denseLayout(attention.bias->shape));
  if (attention.dropout != 0) {
    bind(call, Port::Seed, *attention.seed, denseLayout({1, 1, 1, 1}));
    // An i64 zero: the seed alone tells masks apart.
    bindConstant(call, Port::Offset, 1, {0, 0});
  }
  if (attention.grad_output) {
    bindHeads(call, Port::GradOutput, *attention.grad_output);
    bindHeads(call, Port::GradQuery, *attention.grad_query);
    bindHeads(call, Port::GradKey, *attention.grad_key);
    bindHeads(call, Port::GradValue, *attention.grad_value);
  }
  if (needsPaddingMask(attention))
    for (auto [port, length] : {std::pair(Port::QueryLengths, queries),
                                std::pair(Port::KeyLengths, keys)})
      bindConstant(call, port, batches,
                   std::vector(batches, static_cast<int32_t>(length)));
  return call;
}

CudnnCall describeCall(const fb::ConvolutionT &convolution,
                       bool deterministic) {
  // cudnn_frontend would scale it by an f32 that cuDNN reads as an f64.
  if (convolution.input->dtype == fb::DType::F64)
    throw Error(QUIPC_DEVICE_ERROR,
                "cuDNN has no algorithm for this F64 convolution");
  CudnnCall call{{ConvolutionOptions{convolution.computed, convolution.stride,
                                     convolution.padding, convolution.dilation},
                  convolution.input->dtype, deterministic,
                  convolution.workspace->bytes()},
                 convolution.workspace.get()};
  bindPixels(call, Port::Input, *convolution.input);
  bindPixels(call, Port::Filter, *convolution.filter);
  bindPixels(call, Port::Output, *convolution.output);
  return call;
}

} // namespace quipc::runtime::cuda
