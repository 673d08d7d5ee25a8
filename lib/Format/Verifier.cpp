#include "quipc/Format/Verifier.h"

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <stdexcept>
#include <utility>

namespace quipc::fb {
namespace {

using Shape = std::vector<int64_t>;

constexpr int64_t largestInt32 = std::numeric_limits<int32_t>::max();

struct Defect : std::runtime_error {
  using std::runtime_error::runtime_error;
};

bool is16BitFloat(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16;
}

bool fits(uint64_t offset, uint64_t bytes, uint64_t limit) {
  return offset <= limit && bytes <= limit - offset;
}

/// The kind of segment in which the runtime expects a role, if it matters.
std::optional<SegmentKind> requiredSegment(Role role) {
  switch (role) {
  case Role::Parameter:
  case Role::Master:
  case Role::FirstMoment:
  case Role::SecondMoment:
  case Role::MaxSecondMoment:
  case Role::StepCount:
  case Role::RandomState:
    return SegmentKind::State;
  case Role::Input:
    return SegmentKind::Inputs;
  case Role::Loss:
  case Role::GradNorm:
  case Role::Skipped:
  case Role::IndexFault:
    return SegmentKind::Status;
  default:
    return std::nullopt;
  }
}

/// The type of a role that the runtime reads as one scalar.
std::optional<DType> scalarType(Role role) {
  switch (role) {
  case Role::Loss:
  case Role::GradNorm:
    return DType::F64;
  case Role::Skipped:
    return DType::Bool;
  case Role::IndexFault:
    return DType::I64;
  default:
    return std::nullopt;
  }
}

class ArtifactVerifier {
public:
  explicit ArtifactVerifier(const ArtifactT &artifact) : artifact(artifact) {}

  void verify() {
    require(artifact.version == FormatVersion::Current,
            "its format version is ", static_cast<uint32_t>(artifact.version),
            ", and this runtime reads version ",
            static_cast<uint32_t>(FormatVersion::Current));
    require(artifact.target <= Target::MAX, "unknown target");
    verifySegments();
    verifyTensors();
    verifyIndexChecks();
    verifyKernels();
    verifyPrograms();
  }

private:
  template <typename... Parts>
  [[noreturn]] void fail(const Parts &...parts) const {
    throw Defect(concat(subject, ": ", parts...));
  }

  template <typename... Parts>
  void require(bool condition, const Parts &...parts) const {
    if (!condition)
      fail(parts...);
  }

  int64_t multiply(int64_t lhs, int64_t rhs) const {
    int64_t product = 0;
    require(!__builtin_mul_overflow(lhs, rhs, &product), "a size overflows");
    return product;
  }

  int64_t add(int64_t lhs, int64_t rhs) const {
    int64_t sum = 0;
    require(!__builtin_add_overflow(lhs, rhs, &sum), "a size overflows");
    return sum;
  }

  /// Makes sure that no product of the shape's extents overflows.
  void verifyShape(const Shape &shape, DType dtype) const {
    require(dtype <= DType::MAX, "unknown element type");
    auto bytes = static_cast<int64_t>(elementBytes(dtype));
    for (int64_t extent : shape) {
      require(extent >= 0, "the shape ", listText(shape), " is negative");
      bytes = multiply(bytes, std::max<int64_t>(extent, 1));
    }
  }

  void verifyRegion(const Region &region) const {
    require(region.segment() < usableBytes.size(), "segment ", region.segment(),
            " does not exist");
    require(
        fits(region.offset(), region.bytes(), usableBytes[region.segment()]),
        region.bytes(), " bytes at offset ", region.offset(),
        " lie outside segment ", region.segment(), ", which has ",
        usableBytes[region.segment()]);
  }

  void verifySegments() {
    std::set<SegmentKind> seen;
    for (const auto &segment : artifact.segments) {
      subject = concat("segment ", usableBytes.size());
      require(segment->kind <= SegmentKind::MAX, "unknown kind");
      require(std::in_range<int64_t>(segment->bytes), "a size overflows");
      require(segment->kind == SegmentKind::Module ||
                  segment->kind == SegmentKind::Derived ||
                  seen.insert(segment->kind).second,
              "there is already a segment of kind ",
              EnumNameSegmentKind(segment->kind));
      usableBytes.push_back(segment->bytes);
      if (segment->kind == SegmentKind::Arena)
        arenaBytes = segment->bytes;
    }
  }

  void verifyTensor(const TensorT &tensor) const {
    verifyShape(tensor.shape, tensor.dtype);
    verifyRegion({tensor.segment, tensor.offset, tensorBytes(tensor)});
    require(tensor.offset % elementBytes(tensor.dtype) == 0, "is misaligned");

    SegmentKind kind = artifact.segments[tensor.segment]->kind;
    require(requiredSegment(tensor.role).value_or(kind) == kind &&
                (kind != SegmentKind::Inputs || tensor.role == Role::Input),
            "cannot lie in a segment of kind ", EnumNameSegmentKind(kind));
    if (std::optional<DType> dtype = scalarType(tensor.role))
      require(tensor.dtype == *dtype &&
                  tensorBytes(tensor) == elementBytes(*dtype),
              "must be one ", EnumNameDType(*dtype));
    if (tensor.role == Role::Hyperparameters)
      require(tensor.dtype == DType::F64 && tensor.shape.size() == 2 &&
                  tensor.shape[1] == hyperparametersPerGroup,
              "must be F64 [groups, ", hyperparametersPerGroup, "]");
  }

  void verifyTensors() {
    std::set<std::pair<Role, std::string>> identities;
    std::vector<size_t> occupants(artifact.segments.size());
    size_t hyperparameterBytes = 0;
    for (const auto &tensor : artifact.tensors) {
      subject = concat("tensor '", tensor->name, "'");
      require(tensor->role <= Role::MAX, "unknown role");
      subject = concat(EnumNameRole(tensor->role), " ", subject);
      verifyTensor(*tensor);

      bool onePerArtifact =
          tensor->role == Role::Hyperparameters ||
          (scalarType(tensor->role) && tensor->role != Role::IndexFault);
      require(
          identities.emplace(tensor->role, onePerArtifact ? "" : tensor->name)
              .second,
          "appears twice");
      if (tensor->role == Role::Hyperparameters)
        hyperparameterBytes = tensorBytes(*tensor);
      if (artifact.segments[tensor->segment]->kind == SegmentKind::Module) {
        require(tensor->offset == 0, "must start its Module segment");
        // Lent memory ends where the tensor does.
        usableBytes[tensor->segment] = tensorBytes(*tensor);
      }
      ++occupants[tensor->segment];
    }

    for (size_t index = 0; index < occupants.size(); ++index) {
      subject = concat("segment ", index);
      require(artifact.segments[index]->kind != SegmentKind::Module ||
                  occupants[index] == 1,
              "a Module segment must hold exactly one tensor");
    }
    subject = "hyperparameters";
    require(artifact.hyperparameters.size() * sizeof(double) ==
                hyperparameterBytes,
            "the initial values do not match their tensor");
  }

  bool hasRole(size_t tensor, Role role) const {
    return tensor < artifact.tensors.size() &&
           artifact.tensors[tensor]->role == role;
  }

  void verifyIndexChecks() {
    for (const auto &check : artifact.index_checks) {
      subject = concat("index check at ", check->location);
      require(hasRole(check->tensor, Role::IndexFault), "tensor ",
              check->tensor, " is not an IndexFault");
      require(check->input == -1 || hasRole(check->input, Role::Input),
              "tensor ", check->input, " is not an Input");
    }
  }

  void verifyKernels() {
    for (const auto &kernel : artifact.kernels) {
      subject = concat("kernel '", kernel->symbol, "'");
      require(kernel->code_object < artifact.code_objects.size(),
              "code object ", kernel->code_object, " does not exist");
      require(!artifact.code_objects[kernel->code_object]->binary.empty(),
              "its code object is empty");
      require(artifact.target != Target::Cuda ||
                  (kernel->blocks <= largestInt32 && kernel->threads >= 1 &&
                   kernel->threads <= 1024),
              "CUDA cannot launch ", kernel->blocks, " blocks of ",
              kernel->threads, " threads");
    }
  }

  void verifyPrograms() {
    std::set<std::string> names;
    for (const auto &program : artifact.programs) {
      subject = concat("program '", program->name, "'");
      require(names.insert(program->name).second, "appears twice");
      for (size_t index = 0; index < program->commands.size(); ++index) {
        const CommandT &command = *program->commands[index];
        subject = concat("command ", index, " of '", program->name, "'");
        if (!command.label.empty())
          subject += concat(" (", command.label, ")");
        for (uint32_t earlier : command.after)
          require(earlier < index, "waits for command ", earlier,
                  ", which is not an earlier one");
        verifyOperation(command.operation);
      }
      subject = concat("a temporary of '", program->name, "'");
      for (const auto &temporary : program->temporaries)
        verifyTemporary(*temporary, program->commands.size());
    }
  }

  void verifyTemporary(const TemporaryT &temporary, size_t commands) const {
    require(temporary.first <= temporary.last && temporary.last < commands,
            "cannot live from command ", temporary.first, " to command ",
            temporary.last, " of ", commands);
    require(fits(temporary.offset, temporary.bytes, arenaBytes),
            temporary.bytes, " bytes at offset ", temporary.offset,
            " lie outside the arena, which has ", arenaBytes);
    verifyShape(temporary.shape, temporary.dtype);
  }

  void verifyOperation(const OperationUnion &operation) const {
    if (const LaunchT *launch = operation.AsLaunch())
      verifyLaunch(*launch);
    else if (const MatmulT *matmul = operation.AsMatmul())
      verifyMatmul(*matmul);
    else if (const AttentionT *attention = operation.AsAttention())
      verifyAttention(*attention);
    else
      fail("unknown operation");
  }

  void verifyLaunch(const LaunchT &launch) const {
    require(launch.kernel < artifact.kernels.size(), "kernel ", launch.kernel,
            " does not exist");
    for (const Region &operand : launch.operands)
      verifyRegion(operand);
  }

  const ViewT &verifyView(const char *name, const std::unique_ptr<ViewT> &view,
                          size_t rank) const {
    require(view && view->region, name, " is missing");
    require(view->shape.size() == rank && view->strides.size() == rank, name,
            " must have ", rank, " extents and strides");
    verifyShape(view->shape, view->dtype);
    verifyRegion(*view->region);

    int64_t span = 1;
    for (size_t axis = 0; axis < rank; ++axis) {
      require(view->shape[axis] >= 1 && view->shape[axis] <= largestInt32, name,
              " has the shape ", listText(view->shape),
              ", which is empty or too large for a library call");
      require(view->strides[axis] >= 0, name, " has a negative stride");
      span = add(span, multiply(view->shape[axis] - 1, view->strides[axis]));
    }
    size_t element = elementBytes(view->dtype);
    require(view->region->offset() % element == 0, name, " is misaligned");
    require(std::cmp_less_equal(span, view->region->bytes() / element), name,
            " reaches beyond its region");
    return *view;
  }

  const ViewT &verifyView(const char *name, const std::unique_ptr<ViewT> &view,
                          DType dtype, const Shape &shape) const {
    verifyView(name, view, shape.size());
    require(view->dtype == dtype && view->shape == shape, name, " is ",
            EnumNameDType(view->dtype), " ", listText(view->shape),
            " and must be ", EnumNameDType(dtype), " ", listText(shape));
    return *view;
  }

  void verifyDenseView(const char *name, const std::unique_ptr<ViewT> &view,
                       DType dtype, const Shape &shape) const {
    require(isDense(verifyView(name, view, dtype, shape)), name,
            " must be dense");
  }

  void verifyWorkspace(const std::unique_ptr<Region> &workspace) const {
    require(workspace != nullptr, "workspace is missing");
    verifyRegion(*workspace);
    require(workspace->bytes() == 0 ||
                workspace->offset() % segmentAlignment == 0,
            "workspace must be aligned to ", segmentAlignment, " bytes");
  }

  void verifyMatrix(const char *name, const ViewT &view) const {
    int64_t leading = matrixLayout(view).leadingDimension;
    require(leading > 0 && leading <= largestInt32, name, " has the strides ",
            listText(view.strides), ", which a BLAS cannot address");
  }

  void verifyMatmul(const MatmulT &matmul) const {
    const ViewT &lhs = verifyView("lhs", matmul.lhs, 3);
    const ViewT &result = verifyView("result", matmul.result, 3);
    require(is16BitFloat(lhs.dtype) || lhs.dtype == DType::F32 ||
                lhs.dtype == DType::F64,
            "lhs must be floating-point");
    int64_t batch = lhs.shape[0], columns = result.shape[2];
    DType resultType = is16BitFloat(lhs.dtype) && result.dtype == DType::F32
                           ? DType::F32
                           : lhs.dtype;
    verifyDenseView("result", matmul.result, resultType,
                    {batch, lhs.shape[1], columns});
    verifyMatrix("lhs", lhs);
    verifyMatrix("rhs", verifyView("rhs", matmul.rhs, lhs.dtype,
                                   {batch, lhs.shape[2], columns}));
    if (matmul.addend) {
      const ViewT &addend =
          verifyView("addend", matmul.addend, resultType, result.shape);
      auto hasStride = [&](size_t axis, int64_t stride) {
        return addend.shape[axis] == 1 || addend.strides[axis] == stride;
      };
      require(isDense(addend) ||
                  (hasStride(0, 0) && hasStride(1, 0) && hasStride(2, 1)),
              "addend must be dense or one row");
    }
    verifyWorkspace(matmul.workspace);
  }

  void verifyHeads(const char *name, const std::unique_ptr<ViewT> &view,
                   DType dtype, const Shape &shape) const {
    verifyView(name, view, dtype, shape);
    require(shape[3] == 1 || view->strides[3] == 1, name,
            " must have a last stride of 1");
  }

  void verifyAttention(const AttentionT &attention) const {
    const ViewT &query = verifyView("query", attention.query, 4);
    const ViewT &key = verifyView("key", attention.key, 4);
    const ViewT &value = verifyView("value", attention.value, 4);
    DType dtype = query.dtype;
    require(is16BitFloat(dtype) ||
                (dtype == DType::F32 && artifact.target == Target::Cpu),
            "this target has no attention in ", EnumNameDType(dtype));
    int64_t batch = query.shape[0], queries = query.shape[1];
    int64_t heads = query.shape[2], keys = key.shape[1];
    int64_t keyHeads = key.shape[2];
    require(heads % keyHeads == 0, keyHeads, " key heads do not divide ", heads,
            " query heads");

    Shape outputShape{batch, queries, heads, value.shape[3]};
    verifyHeads("query", attention.query, dtype, query.shape);
    verifyHeads("key", attention.key, dtype,
                {batch, keys, keyHeads, query.shape[3]});
    verifyHeads("value", attention.value, dtype,
                {batch, keys, keyHeads, value.shape[3]});
    verifyDenseView("output", attention.output, dtype, outputShape);
    verifyDenseView("stats", attention.stats, DType::F32,
                    {batch, heads, queries});
    if (attention.bias) {
      const Shape &shape = verifyView("bias", attention.bias, 4).shape;
      verifyDenseView("bias", attention.bias, dtype,
                      {shape[0] == 1 ? 1 : batch, shape[1] == 1 ? 1 : heads,
                       queries, keys});
    }

    require(std::isfinite(attention.scale), "scale must be finite");
    require(attention.dropout >= 0 && attention.dropout < 1,
            "dropout must be in [0, 1)");
    if (attention.dropout != 0 || attention.seed)
      verifyView("seed", attention.seed, DType::I64,
                 Shape(attention.seed ? attention.seed->shape.size() : 0, 1));

    if (attention.grad_output || attention.grad_query || attention.grad_key ||
        attention.grad_value) {
      verifyHeads("grad_output", attention.grad_output, dtype, outputShape);
      verifyDenseView("grad_query", attention.grad_query, dtype, query.shape);
      verifyDenseView("grad_key", attention.grad_key, dtype, key.shape);
      verifyDenseView("grad_value", attention.grad_value, dtype, value.shape);
    }
    verifyWorkspace(attention.workspace);
  }

  const ArtifactT &artifact;
  std::vector<uint64_t> usableBytes;
  uint64_t arenaBytes = 0;
  /// What is being verified, for messages.
  std::string subject = "artifact";
};

} // namespace

std::optional<std::string> findDefect(const ArtifactT &artifact) {
  try {
    ArtifactVerifier(artifact).verify();
    return std::nullopt;
  } catch (const Defect &defect) {
    return defect.what();
  }
}

std::unique_ptr<ArtifactT> readArtifact(const void *data, size_t bytes,
                                        std::string &defect) {
  constexpr size_t headerBytes = 8;
  if (bytes < headerBytes || bytes >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !ArtifactBufferHasIdentifier(data)) {
    defect = "this is not a .quip file";
    return nullptr;
  }

  // FlatBuffers reads in place, and the caller's bytes may be misaligned.
  const auto *begin = static_cast<const uint8_t *>(data);
  std::vector<uint8_t> aligned(begin, begin + bytes);
  // The default limit on tables is too low for a long program.
  constexpr flatbuffers::uoffset_t maxDepth = 64;
  flatbuffers::Verifier verifier(aligned.data(), bytes, maxDepth,
                                 static_cast<flatbuffers::uoffset_t>(bytes));
  if (!VerifyArtifactBuffer(verifier)) {
    defect = "the .quip file is truncated or damaged";
    return nullptr;
  }

  std::unique_ptr<ArtifactT> artifact = UnPackArtifact(aligned.data());
  if (std::optional<std::string> found = findDefect(*artifact)) {
    defect = *found;
    return nullptr;
  }
  return artifact;
}

} // namespace quipc::fb
