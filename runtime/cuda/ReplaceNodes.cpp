#include "cuda/ReplaceNodes.h"

#include <algorithm>

namespace quipc::runtime::cuda {
namespace {

using Bytes = std::span<const std::byte>;

constexpr const char *action = "edit a graph";

bool overlap(Bytes lhs, Bytes rhs) {
  return std::max(lhs.data(), rhs.data()) <
         std::min(lhs.data() + lhs.size(), rhs.data() + rhs.size());
}

bool covers(Bytes outer, Bytes inner) {
  return outer.data() <= inner.data() &&
         inner.data() + inner.size() <= outer.data() + outer.size();
}

Nodes listNodes(cudaGraph_t graph) {
  size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count), action);
  Nodes nodes(count);
  if (count != 0)
    check(cudaGraphGetNodes(graph, nodes.data(), &count), action);
  return nodes;
}

class Replacer {
public:
  Replacer(cudaGraph_t graph, const std::vector<Task> &tasks,
           const std::vector<Nodes> &ends, Gpu &gpu)
      : graph(graph), tasks(tasks), ends(ends), gpu(gpu) {
    // A task without nodes ends with those of earlier ones.
    for (uint32_t task = 0; task < ends.size(); ++task)
      for (cudaGraphNode_t node : ends[task])
        enders.emplace(node, task);
  }

  HostCalls run() {
    Nodes hosts;
    for (cudaGraphNode_t node : listNodes(graph)) {
      cudaGraphNodeType type{};
      check(cudaGraphNodeGetType(node, &type), action);
      if (type == cudaGraphNodeTypeMemset)
        replaceMemset(node);
      else if (gpu.stages == 1)
        continue;
      else if (type == cudaGraphNodeTypeHost)
        hosts.push_back(node);
      // They order one launch behind another, as the stream does anyway.
      else if (type == cudaGraphNodeTypeEventRecord ||
               type == cudaGraphNodeTypeWaitEvent)
        retire(node, listDependencies(node));
    }
    return extractCalls(std::move(hosts));
  }

private:
  /// Whatever waited for the node waits for its heirs instead.
  void retire(cudaGraphNode_t node, const Nodes &heirs) {
    for (cudaGraphNode_t later : listDependents(node)) {
      Nodes awaited = listDependencies(later);
      for (cudaGraphNode_t heir : heirs)
        if (std::ranges::find(awaited, heir) == awaited.end())
          addEdge(graph, heir, later);
    }
    check(cudaGraphDestroyNode(node), action);
    if (auto ender = enders.extract(node)) {
      for (Nodes &last : ends)
        if (std::erase(last, node))
          last.insert(last.end(), heirs.begin(), heirs.end());
      for (cudaGraphNode_t heir : heirs)
        enders.emplace(heir, ender.mapped());
    }
  }

  /// NCCL's host nodes hand work to its network thread, and wait only for each
  /// other.
  HostCalls extractCalls(Nodes hosts) {
    HostCalls calls;
    auto isFree = [](cudaGraphNode_t node) {
      return listDependencies(node).empty();
    };
    for (auto next = hosts.end();
         (next = std::ranges::find_if(hosts, isFree)) != hosts.end();) {
      check(cudaGraphHostNodeGetParams(*next, &calls.emplace_back()), action);
      retire(*next, {});
      hosts.erase(next);
    }
    return calls;
  }

  void replaceMemset(cudaGraphNode_t node) {
    cudaMemsetParams memset{};
    check(cudaGraphMemsetNodeGetParams(node, &memset), action);
    Nodes after = listDependencies(node);
    std::optional<Nodes> earliest = findEarliestStart(node, memset, after);
    cudaGraphNode_t fill =
        gpu.getServices().addFill(graph, earliest.value_or(after), memset);
    if (!earliest)
      after.clear();
    after.insert(after.begin(), fill);
    retire(node, after);
  }

  /// The task that has this node before its last one.
  std::optional<uint32_t> findTask(cudaGraphNode_t node) const {
    if (enders.contains(node))
      return std::nullopt;
    for (Nodes next = listDependents(node); !next.empty();
         next = listDependents(next[0]))
      if (auto ender = enders.find(next[0]); ender != enders.end())
        return ender->second;
    return std::nullopt;
  }

  /// A call that begins by clearing its workspace need not wait for its
  /// operands to do so, but only for the earlier users of those bytes.
  std::optional<Nodes> findEarliestStart(cudaGraphNode_t node,
                                         const cudaMemsetParams &memset,
                                         const Nodes &after) const {
    Bytes cleared(static_cast<const std::byte *>(memset.dst),
                  memset.width * memset.elementSize);
    std::optional<uint32_t> task = findTask(node);
    if (!task || memset.height > 1 ||
        !covers(tasks[*task].workspace, cleared) ||
        !std::ranges::is_permutation(after, endsOf(tasks[*task].after, ends)))
      return std::nullopt;

    std::vector<uint32_t> users;
    for (uint32_t earlier = *task; earlier-- > 0;) {
      const Task &other = tasks[earlier];
      if (overlap(other.workspace, cleared) ||
          std::ranges::any_of(other.operands, [&](Bytes operand) {
            return overlap(operand, cleared);
          }))
        users.push_back(earlier);
      // It follows all the users before it.
      if (covers(other.workspace, cleared))
        break;
    }
    return endsOf(users, ends);
  }

  cudaGraph_t graph;
  const std::vector<Task> &tasks;
  std::vector<Nodes> ends;
  Gpu &gpu;
  std::map<cudaGraphNode_t, uint32_t> enders;
};

} // namespace

HostCalls replaceBlockingNodes(cudaGraph_t graph,
                               const std::vector<Task> &tasks,
                               const std::vector<Nodes> &ends, Gpu &gpu) {
  return Replacer(graph, tasks, ends, gpu).run();
}

} // namespace quipc::runtime::cuda
