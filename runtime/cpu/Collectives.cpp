#include "cpu/Collectives.h"

#include "quipc/Format/Layout.h"

#include <algorithm>

namespace quipc::runtime::cpu {
namespace {

/// Bounds the memory that a reduce-scatter takes beside the plan's.
constexpr size_t scatteredAtOnce = size_t{8} << 20;

} // namespace

bool runCollective(const Collective &collective, const Options &options,
                   size_t device) {
  size_t width = fb::elementBytes(collective.dtype),
         bytes = collective.count * width;
  auto allReduce = [&](std::byte *data, size_t size) {
    return options.allReduce(
               options.allReduceContext, device, data, size / width,
               static_cast<quipc_dtype>(collective.dtype),
               static_cast<quipc_combiner>(collective.combiner)) == 0;
  };
  if (collective.kind == fb::Operation::AllReduce)
    return allReduce(collective.destination, bytes);

  if (collective.kind == fb::Operation::AllGather) {
    std::fill_n(collective.destination, options.ranks * bytes, std::byte{});
    std::copy_n(collective.source, bytes,
                collective.destination + options.rank * bytes);
    return allReduce(collective.destination, options.ranks * bytes);
  }

  size_t most = (scatteredAtOnce / options.ranks / width + 1) * width;
  std::vector<std::byte> sums;
  for (size_t offset = 0; offset < bytes; offset += most) {
    size_t part = std::min(most, bytes - offset);
    sums.resize(options.ranks * part);
    for (size_t rank = 0; rank < options.ranks; ++rank)
      std::copy_n(collective.source + rank * bytes + offset, part,
                  sums.data() + rank * part);
    if (!allReduce(sums.data(), sums.size()))
      return false;
    std::copy_n(sums.data() + options.rank * part, part,
                collective.destination + offset);
  }
  return true;
}

} // namespace quipc::runtime::cpu
