#include "Checker.h"
#include "quipc/Format/Operands.h"

#include <cmath>
#include <utility>

namespace quipc::fb {
namespace {

bool is16BitFloat(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16;
}

bool isFloat(DType dtype) {
  return is16BitFloat(dtype) || dtype == DType::F32 || dtype == DType::F64;
}

class CommandVerifier : Checker {
public:
  CommandVerifier(const Checker &checker, const ProgramT &program)
      : Checker(checker), program(program) {}

  void verify() {
    std::string owner = subject;
    // For each command, the links that have ended when it has.
    std::vector<size_t> linksBehind;
    size_t links = 0;
    bool hasAgreed = false;
    for (const auto &command : program.commands) {
      size_t index = linksBehind.size(), behind = 0;
      subject = concat("command ", index, " of ", owner);
      if (!command->label.empty())
        subject += concat(" (", command->label, ")");
      for (uint32_t earlier : command->after) {
        require(earlier < index, "waits for command ", earlier,
                ", which is not an earlier one");
        behind = std::max(behind, linksBehind[earlier]);
      }
      verifyCommand(*command);
      if (isLink(command->operation.type)) {
        require(behind == links, "must wait for the link before it");
        require(!hasAgreed || command->operation.AsAllGather(),
                "no link may follow an Agree, but for all-gathers");
        hasAgreed |= command->operation.type == Operation::Agree;
        behind = ++links;
      }
      linksBehind.push_back(behind);
    }
  }

private:
  void verifyOwnRegion(const Region &region) const {
    verifyRegion(region);
    require(artifact.segments[region.segment()]->device == program.device,
            "segment ", region.segment(), " lies on another device");
  }

  void verifyCommand(const CommandT &command) const {
    require(!command.work || command.work->dtype <= DType::MAX,
            "unknown element type");
    const OperationUnion &operation = command.operation;
    if (const LaunchT *launch = operation.AsLaunch())
      verifyOwnLaunch(*launch);
    else if (const ChoiceT *choice = operation.AsChoice())
      verifyChoice(*choice);
    else if (const MatmulT *matmul = operation.AsMatmul())
      verifyMatmul(*matmul);
    else if (const AttentionT *attention = operation.AsAttention())
      verifyAttention(*attention);
    else if (const ConvolutionT *convolution = operation.AsConvolution())
      verifyConvolution(*convolution);
    else if (const SendT *send = operation.AsSend())
      verifyMessage(*send, &ChannelT::sender);
    else if (const ReceiveT *receive = operation.AsReceive())
      verifyMessage(*receive, &ChannelT::receiver);
    else if (const AllReduceT *reduce = operation.AsAllReduce())
      verifyAllReduce(*reduce);
    else if (const AllGatherT *gather = operation.AsAllGather())
      verifyAllGather(*gather);
    else if (const ReduceScatterT *scatter = operation.AsReduceScatter())
      verifyReduceScatter(*scatter);
    else if (const AgreeT *agree = operation.AsAgree())
      verifyAgree(*agree);
    else if (const HostCopyT *copy = operation.AsHostCopy())
      verifyHostCopy(*copy);
    else
      fail("unknown operation");
  }

  void verifyOwnLaunch(const LaunchT &launch) const {
    for (const Region &operand : launch.operands)
      verifyOwnRegion(operand);
    verifyLaunch(*this, launch);
  }

  void verifyChoice(const ChoiceT &choice) const {
    require(!choice.alternatives.empty(), "has no alternative");
    require(!choice.timed || !artifact.deterministic,
            "a deterministic step cannot choose by timing");
    for (const auto &alternative : choice.alternatives) {
      require(!alternative->steps.empty(), "an alternative is empty");
      for (const auto &step : alternative->steps) {
        require(!isLink(step->operation.type) && !step->operation.AsChoice() &&
                    step->after.empty(),
                "an alternative holds only launches and calls, without edges");
        verifyCommand(*step);
      }
    }
  }

  const ViewT &verifyView(const char *name, const std::unique_ptr<ViewT> &view,
                          size_t rank,
                          int64_t largestExtent = largestInt32) const {
    require(view && view->region, name, " is missing");
    require(view->shape.size() == rank && view->strides.size() == rank, name,
            " must have ", rank, " extents and strides");
    verifyShape(view->shape, view->dtype);
    verifyOwnRegion(*view->region);

    int64_t span = 1;
    for (size_t axis = 0; axis < rank; ++axis) {
      require(view->shape[axis] >= 1 && view->shape[axis] <= largestExtent,
              name, " has the shape ", listText(view->shape),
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
    verifyOwnRegion(*workspace);
    require(workspace->bytes() == 0 ||
                workspace->offset() % segmentAlignment == 0,
            "workspace must be aligned to ", segmentAlignment, " bytes");
  }

  void verifyMatrix(const char *name, const ViewT &view) const {
    int64_t leading = matrixLayout(view).leadingDimension;
    require(leading > 0 && leading <= largestInt32, name, " has the strides ",
            listText(view.strides), ", which a BLAS cannot address");
  }

  void verifyFp8(const MatmulT &matmul) const {
    constexpr int64_t multiple = 16;
    const ViewT &lhs = *matmul.lhs, &rhs = *matmul.rhs;
    int64_t depth = lhs.shape[2];
    require(lhs.shape[0] == 1 && depth % multiple == 0 &&
                rhs.shape[2] % multiple == 0 && isDense(lhs) &&
                rhs.strides[1] == 1 && rhs.strides[2] == depth,
            "E4M3 operands must be single matrices, dense along their depth, "
            "in multiples of ",
            multiple);
    bool scalesRows =
        artifact.target == Target::Cpu &&
        verifyView("lhs_scales", matmul.lhs_scales, 1).shape[0] > 1;
    verifyDenseView("lhs_scales", matmul.lhs_scales, DType::F32,
                    {scalesRows ? lhs.shape[1] : 1});
    verifyDenseView("rhs_scales", matmul.rhs_scales, DType::F32, {1});
    require(scalesRows || !matmul.addend || isDense(*matmul.addend),
            "addend must be dense");
  }

  void verifyMatmul(const MatmulT &matmul) const {
    const ViewT &lhs = verifyView("lhs", matmul.lhs, 3);
    const ViewT &result = verifyView("result", matmul.result, 3);
    bool isFp8 = lhs.dtype == DType::E4M3;
    require(isFp8 || isFloat(lhs.dtype), "lhs must be floating-point");
    int64_t batch = lhs.shape[0], columns = result.shape[2];
    DType resultType =
        elementBytes(lhs.dtype) <= 2 && result.dtype == DType::F32 ? DType::F32
        : isFp8                                                    ? DType::BF16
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
    if (isFp8)
      verifyFp8(matmul);
    else
      require(!matmul.lhs_scales && !matmul.rhs_scales,
              "only E4M3 operands have scales");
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
      verifyHeads("grad_query", attention.grad_query, dtype, query.shape);
      verifyHeads("grad_key", attention.grad_key, dtype, key.shape);
      verifyHeads("grad_value", attention.grad_value, dtype, value.shape);
    }
    verifyWorkspace(attention.workspace);
  }

  void verifyConvolution(const ConvolutionT &convolution) const {
    require(convolution.computed <= Computed::MAX, "unknown kind of result");
    const ViewT &input = verifyView("input", convolution.input, 4);
    const Shape &filter = verifyView("filter", convolution.filter, 4).shape;
    require(isFloat(input.dtype), "input must be floating-point");
    int64_t groups = convolution.groups;
    require(groups >= 1 && input.shape[3] % groups == 0 &&
                filter[0] % groups == 0,
            groups, " groups do not divide ", input.shape[3], " and ",
            filter[0], " channels");
    verifyPair("stride", convolution.stride, 1);
    verifyPair("padding", convolution.padding, 0);
    verifyPair("dilation", convolution.dilation, 1);

    Shape output{input.shape[0], 0, 0, filter[0]};
    for (size_t axis : {0, 1}) {
      int64_t room = input.shape[axis + 1] + 2 * convolution.padding[axis] -
                     (filter[axis + 1] - 1) * convolution.dilation[axis] - 1;
      require(room >= 0, "the filter is larger than the padded input");
      output[axis + 1] = room / convolution.stride[axis] + 1;
    }
    verifyDenseView("input", convolution.input, input.dtype, input.shape);
    verifyDenseView("filter", convolution.filter, input.dtype,
                    {filter[0], filter[1], filter[2], input.shape[3] / groups});
    require(filter[1] * filter[2] * filter[3] <= largestInt32,
            "the filter is too large for a library call");
    verifyDenseView("output", convolution.output, input.dtype, output);
    verifyWorkspace(convolution.workspace);
  }

  void verifyPair(const char *name, const Shape &values, int64_t least) const {
    require(values.size() == 2 && std::min(values[0], values[1]) >= least &&
                std::max(values[0], values[1]) <= largestInt32,
            name, " cannot be ", listText(values));
  }

  template <typename Message>
  void verifyMessage(const Message &message, uint32_t ChannelT::*end) const {
    require(message.channel < artifact.channels.size(), "channel ",
            message.channel, " does not exist");
    const ChannelT &channel = *artifact.channels[message.channel];
    require(channel.*end == program.device, "channel ", message.channel,
            " leads from device ", channel.sender, " to device ",
            channel.receiver);
    require(message.data != nullptr, "data is missing");
    verifyOwnRegion(*message.data);
    require(message.data->bytes() <= channel.bytes, message.data->bytes(),
            " bytes do not fit a slot of ", channel.bytes);
  }

  void verifyAllReduce(const AllReduceT &reduce) const {
    require(artifact.ranks > 1, "an all-reduce needs several ranks");
    require(reduce.combiner <= Combiner::MAX, "unknown combiner");
    require(reduce.data != nullptr, "data is missing");
    const ViewT &data =
        verifyView("data", reduce.data, reduce.data->shape.size(), INT64_MAX);
    require(isDense(data), "data must be dense");
    require(data.dtype != DType::Bool && data.dtype != DType::I16,
            "there is no all-reduce in ", EnumNameDType(data.dtype));
  }

  void verifyHostCopy(const HostCopyT &copy) const {
    require(copy.source && copy.destination, "a side of the copy is missing");
    verifyOwnRegion(*copy.source);
    verifyOwnRegion(*copy.destination);
    require(copy.source->bytes() == copy.destination->bytes(),
            "the sides of the copy differ in size");
    require(artifact.segments[copy.source->segment()]->space !=
                artifact.segments[copy.destination->segment()]->space,
            "must copy between the device and the host");
  }

  void verifyShares(const Region &whole, const Region &shard) const {
    require(artifact.ranks > 1, "shards need several ranks");
    require(shard.bytes() != 0 && whole.bytes() % artifact.ranks == 0 &&
                whole.bytes() / artifact.ranks == shard.bytes(),
            "whole must be as long as a shard for each rank");
    require(!overlap(whole, shard), "whole and shard overlap");
  }

  void verifyAllGather(const AllGatherT &gather) const {
    require(gather.whole && gather.shard, "an operand is missing");
    verifyOwnRegion(*gather.whole);
    verifyOwnRegion(*gather.shard);
    verifyShares(*gather.whole, *gather.shard);
  }

  void verifyReduceScatter(const ReduceScatterT &scatter) const {
    const ViewT &whole = verifyView("whole", scatter.whole, 1, INT64_MAX),
                &shard = verifyView("shard", scatter.shard, 1, INT64_MAX);
    for (const ViewT *view : {&whole, &shard})
      require(isDense(*view) &&
                  view->region->bytes() ==
                      elementCount(*view) * elementBytes(view->dtype),
              "whole and shard must be dense, and fill their regions");
    require(whole.dtype == shard.dtype &&
                (whole.dtype == DType::F32 || whole.dtype == DType::F64),
            "whole and shard must both be F32 or F64");
    verifyShares(*whole.region, *shard.region);
  }

  void verifyAgree(const AgreeT &agree) const {
    require(agree.votes != nullptr, "votes is missing");
    const Region &votes = *agree.votes;
    verifyOwnRegion(votes);
    require(votes.offset() % sizeof(double) == 0, "votes is misaligned");
    require(votes.bytes() % sizeof(double) == 0 && votes.bytes() != 0 &&
                votes.bytes() <= mostVotes * sizeof(double),
            "votes must be 1 to ", mostVotes, " F64");
  }

  const ProgramT &program;
};

} // namespace

void verifyCommands(const Checker &checker, const ProgramT &program) {
  CommandVerifier(checker, program).verify();
}

} // namespace quipc::fb
