//===- Grouping.cpp - Which roots share a kernel --------------------------===//
//
// Each root starts as a kernel of its own, and joins those that write what it
// reads or that read the same. Two can join if no third must run between them,
// and if each value that passes between them is read by the thread that
// computed it.
//
//===----------------------------------------------------------------------===//

#include "Grouping.h"
#include "quipc/Analysis/Indexing.h"

#include <deque>
#include <set>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Looking only this far back keeps the work linear and lifetimes short.
static constexpr size_t kMostDistance = 96, kSiblingsTried = 4;
static constexpr size_t kMostMembers = 32, kMostInputs = 48;
/// A kernel that reduces both ways keeps whole rows of column totals in
/// registers, and has a block per band.
static constexpr int64_t kMostColumnsBothWays = 8192, kFewestBandsBothWays = 16,
                         kShortChunk = 4;

namespace {
struct Cluster;

/// A root's op. It walks over `size` positions, which variable 0 counts.
struct Node {
  struct Read {
    Value root;
    IndexExpr position;
  };

  Operation *op = nullptr;
  size_t number = 0;
  int64_t size = 0;
  std::optional<ReductionDomain> reduction;
  SmallVector<Read> reads;
  Cluster *cluster = nullptr;
  SmallVector<Node *> readers;
};

struct Cluster {
  SmallVector<Node *> nodes;
  std::optional<KernelDomain> domain;
  bool canJoin = false;
  size_t place = 0;
};

class Grouper {
public:
  explicit Grouper(const DenseSet<Value> &roots) : roots(roots) {}

  void add(Operation *op) {
    Node &node = nodes.emplace_back();
    node.op = op;
    node.number = nodes.size();
    nodeOf[op] = &node;
    Cluster &cluster = clusters.emplace_back();
    cluster.nodes = {&node};
    cluster.place = order.size();
    node.cluster = &cluster;
    order.push_back(&cluster);
    describe(node, cluster);

    for (Node *other : findCandidates(node))
      tryJoining(*other->cluster, *node.cluster);
    for (const Node::Read &read : node.reads)
      if (Node *producer = getNode(read.root);
          producer->readers.empty() || producer->readers.back() != &node)
        producer->readers.push_back(&node);
  }

  std::vector<Group> takeGroups() {
    std::vector<Group> groups;
    for (Cluster *cluster : order)
      groups.push_back(
          {llvm::map_to_vector(cluster->nodes,
                               [](Node *node) { return node->op; }),
           getInputs(cluster->nodes), cluster->domain});
    return groups;
  }

private:
  using Visited = DenseMap<Value, std::set<IndexExpr>>;

  Node *getNode(Value root) const {
    return nodeOf.lookup(root.getDefiningOp());
  }

  void describe(Node &node, Cluster &cluster) {
    Operation *op = node.op;
    Visited visited;
    if (isa<ReadOp>(op) || isLibraryCall(op)) {
      for (Value operand : op->getOperands())
        node.reads.push_back({stripViews(operand), 0});
      return;
    }
    if (auto scatter = dyn_cast<ScatterAddOp>(op)) {
      ArrayRef<int64_t> shape = shapeOf(scatter.getUpdates());
      for (Value operand : op->getOperands())
        findReads(node, operand, getVariables(shapeOf(operand)), visited);
      int64_t columns =
          ShapedType::getNumElements(shape.drop_front(scatter.getDim() + 1));
      cluster.domain = {sizeOf(scatter.getUpdates()) / columns,
                        columns,
                        shape[scatter.getDim()],
                        {Level::Element}};
      return;
    }

    if (auto reduce = dyn_cast<ReduceOp>(op)) {
      node.size = sizeOf(reduce.getInput());
      node.reduction.emplace(reduce);
      findReads(
          node, reduce.getInput(),
          node.reduction->getInputIndex(IndexExpr::variable(0, node.size)),
          visited);
    } else {
      node.size = sizeOf(op->getResult(0));
      findOperandReads(node, op,
                       delinearize(IndexExpr::variable(0, node.size),
                                   shapeOf(op->getResult(0))),
                       visited);
    }
    cluster.domain = findDomain(cluster.nodes);
    cluster.canJoin = true;
  }

  void findReads(Node &node, Value value, const Index &index,
                 Visited &visited) {
    IndexExpr position = linearize(index, shapeOf(value));
    if (!visited[value].insert(position).second)
      return;
    if (roots.contains(value))
      node.reads.push_back({value, position});
    else
      findOperandReads(node, value.getDefiningOp(), index, visited);
  }

  void findOperandReads(Node &node, Operation *op, const Index &index,
                        Visited &visited) {
    for (OpOperand &operand : op->getOpOperands()) {
      Index operandIndex;
      if (auto gather = dyn_cast<GatherOp>(op);
          gather && operand.getOperandNumber() == 0) {
        operandIndex = index;
        operandIndex[gather.getDim()] = IndexExpr::variable(
            ++dataVariables, shapeOf(operand.get())[gather.getDim()]);
      } else if (!isa<RandomBitsOp>(op)) {
        operandIndex = getOperandIndex(op, operand.getOperandNumber(), index);
      }
      findReads(node, operand.get(), operandIndex, visited);
    }
  }

  /// Producers, the largest first, and then recent readers of the same kernels.
  SetVector<Node *> findCandidates(Node &node) const {
    SmallVector<Value> inputs = llvm::to_vector(getInputs({&node}));
    llvm::sort(inputs, [&](Value lhs, Value rhs) {
      return std::pair(bytesOf(lhs), getNode(lhs)->number) >
             std::pair(bytesOf(rhs), getNode(rhs)->number);
    });
    SetVector<Node *> candidates;
    for (Value input : inputs)
      candidates.insert(getNode(input));
    for (Value input : inputs)
      for (Node *producer : getNode(input)->cluster->nodes)
        for (Node *sibling : llvm::reverse(
                 ArrayRef(producer->readers).take_back(kSiblingsTried)))
          // Sharing a small input is no reason to hold two large results at
          // once.
          if (sibling->size == node.size && 8 * sizeOf(input) >= node.size)
            candidates.insert(sibling);
    return candidates;
  }

  SetVector<Value> getInputs(ArrayRef<Node *> members) const {
    SetVector<Value> inputs;
    for (const Node *node : members)
      for (const Node::Read &read : node->reads)
        if (!llvm::is_contained(members, getNode(read.root)))
          inputs.insert(read.root);
    return inputs;
  }

  /// The domain of one kernel for all of `members`, if there is one.
  std::optional<KernelDomain> findDomain(ArrayRef<Node *> members) const {
    const ReductionDomain *byRow = nullptr, *byColumn = nullptr;
    KernelDomain domain = {1, members.front()->size, 1, {}};
    for (const Node *node : members) {
      if (!node->reduction)
        continue;
      const ReductionDomain &own = *node->reduction;
      if (((byRow || byColumn) &&
           (own.rows != domain.rows || own.columns != domain.columns)) ||
          (byColumn && !own.reducesRows && own.chunk != domain.chunk))
        return std::nullopt;
      (own.reducesRows ? byRow : byColumn) = &own;
      domain = {own.rows, own.columns, byColumn ? byColumn->chunk : 1, {}};
    }
    int64_t bands = domain.rows / domain.chunk;
    if (byRow && byColumn &&
        (domain.columns > kMostColumnsBothWays ||
         (bands < kFewestBandsBothWays && domain.chunk > kShortChunk)))
      return std::nullopt;

    for (const Node *node : members) {
      std::optional<Level> level;
      auto consider = [&](Level candidate, int64_t size) {
        if (!level && node->size == size &&
            readsInPlace(*node, candidate, members, domain))
          level = candidate;
      };
      consider(Level::Element, domain.rows * domain.columns);
      if (byRow)
        consider(Level::Row, domain.rows);
      if (byColumn)
        consider(Level::Column, bands * domain.columns);
      if (!level)
        return std::nullopt;
      domain.levels.push_back(!node->reduction               ? *level
                              : node->reduction->reducesRows ? Level::Row
                                                             : Level::Column);
    }
    return domain;
  }

  /// Whether `node`, run at `level`, reads other members only where they are at
  /// hand.
  bool readsInPlace(const Node &node, Level level, ArrayRef<Node *> members,
                    const KernelDomain &domain) const {
    IndexExpr own = IndexExpr::variable(0, node.size);
    return llvm::all_of(node.reads, [&](const Node::Read &read) {
      const auto *member = llvm::find(members, getNode(read.root));
      if (member == members.end())
        return true;
      Level source = domain.levels[member - members.begin()];
      if (source == level)
        return read.position == own;
      return source == Level::Row && level == Level::Element &&
             read.position == own.floorDiv(domain.columns);
    });
  }

  /// Collects what `late` needs among the clusters after `early`. Fails if one
  /// of those needs `early`.
  bool findBetween(const Cluster &early, const Cluster &late,
                   llvm::SmallPtrSetImpl<const Cluster *> &needed) const {
    SmallVector<const Cluster *> pending = {&late};
    while (!pending.empty()) {
      const Cluster *cluster = pending.pop_back_val();
      for (const Node *node : cluster->nodes) {
        for (const Node::Read &read : node->reads) {
          const Cluster *producer = getNode(read.root)->cluster;
          if (producer == &early && cluster != &late)
            return false;
          if (producer->place > early.place && producer != &late &&
              needed.insert(producer).second)
            pending.push_back(producer);
        }
      }
    }
    return true;
  }

  void tryJoining(Cluster &one, Cluster &other) {
    Cluster &early = one.place < other.place ? one : other,
            &late = one.place < other.place ? other : one;
    if (&one == &other || !one.canJoin || !other.canJoin ||
        late.place - early.place > kMostDistance)
      return;
    SmallVector<Node *> members = early.nodes;
    members.append(late.nodes);
    llvm::sort(members,
               [](Node *lhs, Node *rhs) { return lhs->number < rhs->number; });
    if (members.size() > kMostMembers ||
        getInputs(members).size() > kMostInputs)
      return;
    std::optional<KernelDomain> domain = findDomain(members);
    llvm::SmallPtrSet<const Cluster *, 8> needed;
    if (!domain || !findBetween(early, late, needed))
      return;

    early.nodes = members;
    early.domain = domain;
    for (Node *node : members)
      node->cluster = &early;
    size_t first = early.place;
    SmallVector<Cluster *> tail(ArrayRef(order).drop_front(first));
    order.resize(first);
    for (bool goesFirst : {true, false}) {
      for (Cluster *cluster : tail) {
        if (cluster == &late || needed.contains(cluster) != goesFirst)
          continue;
        cluster->place = order.size();
        order.push_back(cluster);
      }
    }
  }

  const DenseSet<Value> &roots;
  std::deque<Node> nodes;
  std::deque<Cluster> clusters;
  DenseMap<Operation *, Node *> nodeOf;
  std::vector<Cluster *> order;
  unsigned dataVariables = 0;
};
} // namespace

std::vector<Group> quipc::groupRoots(func::FuncOp function,
                                     const DenseSet<Value> &roots) {
  Grouper grouper(roots);
  for (Operation &op : function.front())
    if (op.getNumResults() > 0 && roots.contains(op.getResult(0)))
      grouper.add(&op);
  return grouper.takeGroups();
}
