//===- Grouping.cpp - Which roots share a kernel --------------------------===//
//
// Each root starts as a kernel of its own, and joins those that write what it
// reads or that read the same. Two can join if no third must run between them,
// and if each value that passes between them is read by the thread that
// computed it.
//
//===----------------------------------------------------------------------===//

#include "Grouping.h"
#include "Pieces.h"
#include "Roots.h"
#include "RowTransforms.h"
#include "quipc/Analysis/Indexing.h"

#include <deque>
#include <set>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Looking only this far back keeps the work linear and lifetimes short.
static constexpr size_t kMostDistance = 96, kSiblingsTried = 4;
static constexpr size_t kMostMembers = 32, kMostInputs = 48;
/// A large kernel that reduces or transforms needs its registers for that.
static constexpr int64_t kMostHeldInputs = 14, kManyElements = 1 << 20;
/// A kernel that needs whole rows has a block per band.
static constexpr int64_t kFewestBandsBothWays = 16, kShortChunk = 4;
/// A kernel that transforms rows must leave room for a second block beside it,
/// which loads while the first computes.
static constexpr int64_t kMostTransforms = 3,
                         kMostBytesOfSeveralRows = 48 << 10,
                         kMostTotalsBesideRows = 12288;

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
};

struct Cluster {
  SmallVector<Node *> nodes;
  std::optional<KernelDomain> domain;
  SmallVector<Node *> readers;
  bool canJoin = false;
  /// Whether it waits for a library call. Work that does not, such as counting
  /// labels, stays apart, so that it holds up no kernel that needs it.
  bool isLate = false;
  /// The `quip.recomputed` of its first node.
  Attribute recomputation;
  /// The phase of the last read before it that has one.
  std::optional<int64_t> phase;
  size_t place = 0;
};

class Grouper {
public:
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
    cluster.recomputation = kRecomputed.get(op);
    if (std::optional<int64_t> next = getPhaseBegun(op))
      phase = next;
    cluster.phase = phase;
    // The work on both sides of a collective is one stretch, as it is without.
    cluster.isLate = (isLibraryCall(op) && !op->hasTrait<Collective>()) ||
                     getPhaseBegun(op) || cluster.recomputation ||
                     llvm::any_of(node.reads, [&](const Node::Read &read) {
                       return getNode(read.root)->cluster->isLate;
                     });

    for (Value input : getInputsBySize(cluster))
      tryJoining(*getNode(input)->cluster, *node.cluster);
  }

  /// Comes last, so that a transform takes in all of a neighbour's work or
  /// none.
  void joinTransforms() {
    for (Node &node : nodes)
      if (isa<HadamardOp>(node.op))
        node.cluster->canJoin = true;
    needsTransform = true;
    for (Node &node : nodes)
      for (const Node::Read &read : node.reads)
        tryJoining(*getNode(read.root)->cluster, *node.cluster);
    joinSiblings();
  }

  /// Comes second: a value that stays inside its reader's kernel saves more
  /// than a shared read does.
  void joinSiblings() {
    for (Cluster &cluster : clusters)
      cluster.readers.clear();
    for (Node &node : nodes) {
      if (node.cluster->nodes.back() != &node)
        continue;
      for (Value input : getInputsBySize(*node.cluster)) {
        // Sharing a small input is no reason to hold two large results at once.
        if (8 * sizeOf(input) < node.size)
          continue;
        SmallVector<Node *> &siblings = getNode(input)->cluster->readers;
        for (Node *sibling :
             llvm::reverse(ArrayRef(siblings).take_back(kSiblingsTried)))
          tryJoining(*sibling->cluster, *node.cluster);
        siblings.push_back(&node);
      }
    }
  }

  std::vector<Group> takeGroups() {
    std::vector<Group> groups;
    for (Cluster *cluster : order)
      if (cluster)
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
    if (auto decode = dyn_cast<DecodeOp>(op)) {
      for (Value part : decode.getParts())
        node.reads.push_back({part, 0});
      cluster.domain = {
          shapeOf(decode)[0], shapeOf(decode)[1], 1, {Level::Element}};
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
    } else if (isByPiece(op)) {
      node.size = sizeOf(op->getOperand(0));
      for (Value piece : op->getOperands())
        findReads(
            node, piece,
            delinearize(IndexExpr::variable(0, node.size), shapeOf(piece)),
            visited);
    } else {
      node.size = sizeOf(op->getResult(0));
      findOperandReads(node, op,
                       delinearize(IndexExpr::variable(0, node.size),
                                   shapeOf(op->getResult(0))),
                       visited);
    }
    cluster.domain = findDomain(cluster.nodes);
    cluster.canJoin = !isa<HadamardOp>(op);
  }

  void findReads(Node &node, Value value, const Index &index,
                 Visited &visited) {
    IndexExpr position = linearize(index, shapeOf(value));
    if (!visited[value].insert(position).second)
      return;
    if (isRoot(value.getDefiningOp()))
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

  SmallVector<Value> getInputsBySize(const Cluster &cluster) const {
    SmallVector<Value> inputs = getInputs(cluster.nodes).takeVector();
    auto getKey = [&](Value input) {
      return std::tuple(bytesOf(input), getNode(input)->number,
                        cast<OpResult>(input).getResultNumber());
    };
    llvm::sort(inputs,
               [&](Value lhs, Value rhs) { return getKey(lhs) > getKey(rhs); });
    return inputs;
  }

  SetVector<Value> getInputs(ArrayRef<Node *> members) const {
    SetVector<Value> inputs;
    for (const Node *node : members)
      for (const Node::Read &read : node->reads)
        if (!llvm::is_contained(members, getNode(read.root)))
          inputs.insert(read.root);
    return inputs;
  }

  /// Gives `domain` the rows of the members' transforms, if they allow it.
  static bool fitTransforms(ArrayRef<Node *> members, KernelDomain &domain) {
    bool hasRows = llvm::any_of(
        members, [](const Node *node) { return node->reduction.has_value(); });
    int64_t transforms = 0, bytes = 0, totals = 0;
    for (const Node *node : members) {
      if (node->reduction && !node->reduction->reducesRows)
        totals += domain.columns;
      auto transform = dyn_cast<HadamardOp>(node->op);
      if (!transform)
        continue;
      int64_t length = shapeOf(transform).back();
      if (std::exchange(hasRows, true) && length != domain.columns)
        return false;
      domain.rows = domain.rows * domain.columns / length;
      domain.columns = length;
      ++transforms;
      bytes += getRowBytes(transform);
    }
    return transforms == 0 ||
           (transforms <= kMostTransforms && totals <= kMostTotalsBesideRows &&
            (transforms == 1 || bytes <= kMostBytesOfSeveralRows) &&
            (totals == 0 || hasEnoughBands(domain)));
  }

  static bool hasEnoughBands(const KernelDomain &domain) {
    return domain.rows / domain.chunk >= kFewestBandsBothWays ||
           domain.chunk <= kShortChunk;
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
    if ((byRow && byColumn &&
         (domain.columns > kMostColumnsBothWays || !hasEnoughBands(domain))) ||
        !fitTransforms(members, domain))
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
        consider(Level::Column, domain.rows / domain.chunk * domain.columns);
      bool needsElements = isa<HadamardOp>(node->op) || isByPiece(node->op);
      if (!level || (needsElements && level != Level::Element))
        return std::nullopt;
      domain.levels.push_back(!node->reduction               ? *level
                              : node->reduction->reducesRows ? Level::Row
                                                             : Level::Column);
    }
    return domain;
  }

  bool holdsTooMuch(ArrayRef<Node *> members,
                    const KernelDomain &domain) const {
    auto loops = [](const Node *node) {
      return isa<HadamardOp, ReduceOp>(node->op);
    };
    return domain.rows * domain.columns >= kManyElements &&
           llvm::any_of(members, loops) &&
           llvm::count_if(getInputs(members), [&](Value input) {
             return sizeOf(input) >= domain.columns;
           }) > kMostHeldInputs;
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
      if (isByPiece((*member)->op))
        return false;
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

  /// A sum of each row, as of soft targets, is best taken where the rows are
  /// read anyway.
  static bool mayWait(const Cluster &cluster) {
    return llvm::any_of(cluster.nodes, [](const Node *node) {
      return node->reduction && node->reduction->reducesRows &&
             node->reduction->rows > 1 && isFloat(node->op->getResult(0));
    });
  }

  void tryJoining(Cluster &one, Cluster &other) {
    Cluster &early = one.place < other.place ? one : other,
            &late = one.place < other.place ? other : one;
    if (&one == &other || !one.canJoin || !other.canJoin ||
        (one.isLate != other.isLate && !mayWait(one.isLate ? other : one)) ||
        one.phase != other.phase || late.place - early.place > kMostDistance)
      return;
    SmallVector<Node *> members = early.nodes;
    members.append(late.nodes);
    llvm::sort(members,
               [](Node *lhs, Node *rhs) { return lhs->number < rhs->number; });
    auto transforms = [](const Node *node) {
      return isa<HadamardOp>(node->op);
    };
    if ((needsTransform && llvm::none_of(members, transforms)) ||
        members.size() > kMostMembers ||
        getInputs(members).size() > kMostInputs)
      return;
    std::optional<KernelDomain> domain = findDomain(members);
    llvm::SmallPtrSet<const Cluster *, 8> needed;
    if (!domain || holdsTooMuch(members, *domain) ||
        !findBetween(early, late, needed))
      return;

    // Moving a recomputation towards the original would undo what it saves.
    auto mustStay = [&](const Cluster *moved) {
      return moved->recomputation &&
             moved->recomputation != early.recomputation;
    };
    bool overtakes = llvm::any_of(
        ArrayRef(order).slice(early.place + 1, late.place - early.place - 1),
        [&](const Cluster *cluster) {
          return cluster && !needed.contains(cluster);
        });
    if (overtakes && (mustStay(&late) || llvm::any_of(needed, mustStay)))
      return;

    early.nodes = members;
    early.domain = domain;
    early.isLate |= late.isLate;
    for (Node *node : members)
      node->cluster = &early;
    size_t place = early.place, last = late.place;
    SmallVector<Cluster *> window(ArrayRef(order).slice(place, last - place));
    for (bool goesFirst : {true, false}) {
      for (Cluster *cluster : window) {
        if (!cluster || needed.contains(cluster) != goesFirst)
          continue;
        cluster->place = place;
        order[place++] = cluster;
      }
    }
    std::fill(&order[place], &order[last] + 1, nullptr);
    while (!order.back())
      order.pop_back();
  }

  std::deque<Node> nodes;
  std::deque<Cluster> clusters;
  DenseMap<Operation *, Node *> nodeOf;
  /// Null where a cluster has joined another.
  std::vector<Cluster *> order;
  unsigned dataVariables = 0;
  /// Whether only kernels with a transform may still grow.
  bool needsTransform = false;
  std::optional<int64_t> phase;
};
} // namespace

std::vector<Group> quipc::groupRoots(func::FuncOp function) {
  Grouper grouper;
  for (Operation &op : function.front())
    if (isRoot(&op))
      grouper.add(&op);
  grouper.joinSiblings();
  grouper.joinTransforms();
  return grouper.takeGroups();
}
