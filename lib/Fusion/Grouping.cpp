//===- Grouping.cpp - Which roots share a kernel --------------------------===//
//
// Each root starts as a kernel of its own, and joins those that write what it
// reads or that read the same. Two can join if no third must run between them,
// and if each value that passes between them is read by the thread that
// computed it. A transformed row lies in shared memory, where all can read it.
//
//===----------------------------------------------------------------------===//

#include "Grouping.h"
#include "Pieces.h"
#include "Roots.h"
#include "RowTransforms.h"
#include "quipc/Analysis/Indexing.h"
#include "llvm/Support/SaveAndRestore.h"

#include <deque>
#include <numeric>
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
/// A kernel that transforms rows has its column totals in registers.
static constexpr int64_t kMostTransforms = 3, kMostColumnsBesideRows = 12288,
                         kMostTotalsBesideRows = 3 * kMostColumnsBesideRows;
/// It may walk over one piece of longer rows, and compute them all. A piece
/// starts where a warp's vectors do.
static constexpr int64_t kMostPieces = 6, kPieceAlignment = 256;

namespace {
struct Cluster;

/// A root's op. It walks over `size` positions, which variable 0 counts.
struct Node {
  struct Read {
    Value root;
    IndexExpr position;
  };

  bool transforms() const { return isa<HadamardOp>(op); }

  Operation *op = nullptr;
  size_t number = 0;
  int64_t size = 0;
  std::optional<ReductionDomain> reduction;
  SmallVector<Read> reads;
  /// Those of transforms, with each piece of a concat read only within itself.
  SmallVector<Read> rowReads;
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
      int64_t size = 0;
      for (const Node *member : node.cluster->nodes)
        size = std::max(size, member->size);
      for (Value input : getInputsBySize(*node.cluster)) {
        // Sharing a small input is no reason to hold two large tensors at once.
        if (8 * sizeOf(input) < size)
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

    if (auto reduce = dyn_cast<ReduceOp>(op))
      node.reduction.emplace(reduce);
    node.size = sizeOf(node.reduction || isByPiece(op) ? op->getOperand(0)
                                                       : op->getResult(0));
    findAllReads(node);
    auto isTransform = [](const Node::Read &read) {
      return read.root.getDefiningOp<HadamardOp>();
    };
    if (llvm::any_of(node.reads, isTransform)) {
      Node wrapped = node;
      wrapped.reads.clear();
      llvm::SaveAndRestore scope(wrapsPieces, true);
      findAllReads(wrapped);
      node.rowReads = llvm::filter_to_vector(wrapped.reads, isTransform);
    }
    cluster.domain = findDomain(cluster.nodes);
    cluster.canJoin = !isa<HadamardOp>(op);
  }

  void findAllReads(Node &node) {
    Operation *op = node.op;
    IndexExpr own = IndexExpr::variable(0, node.size);
    Visited visited;
    if (node.reduction)
      findReads(node, op->getOperand(0), node.reduction->getInputIndex(own),
                visited);
    else if (isByPiece(op))
      for (Value piece : op->getOperands())
        findReads(node, piece, delinearize(own, shapeOf(piece)), visited);
    else
      findOperandReads(node, op, delinearize(own, shapeOf(op->getResult(0))),
                       visited);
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
      if (auto concat = dyn_cast<ConcatOp>(op); concat && wrapsPieces) {
        IndexExpr &along = operandIndex[concat.getDim()];
        int64_t size = shapeOf(operand.get())[concat.getDim()];
        along = (along + size * shapeOf(concat)[concat.getDim()]).mod(size);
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

  static bool followsColumnSums(const Node &node, ArrayRef<Node *> members) {
    return llvm::any_of(members, [&](const Node *sums) {
      return sums->reduction && !sums->reduction->reducesRows &&
             node.size == sizeOf(sums->op->getResult(0));
    });
  }

  /// For members with a transform: its rows, and the columns of which all
  /// members' rows have a multiple.
  static std::optional<KernelDomain> fitTransforms(ArrayRef<Node *> members,
                                                   HadamardOp first) {
    int64_t rows = sizeOf(first) / shapeOf(first).back();
    KernelDomain domain = {rows, 0, 1, {}};
    const ReductionDomain *byColumn = nullptr;
    int64_t transforms = 0, bytes = 0, totals = 0, longest = 0;
    for (const Node *node : members) {
      if (auto op = dyn_cast<HadamardOp>(node->op)) {
        if (shapeOf(op).back() * rows != node->size)
          return std::nullopt;
        ++transforms;
        bytes += getPaddedBytes(op);
      } else if (const auto &own = node->reduction) {
        if (own->rows != rows || (!own->reducesRows && byColumn &&
                                  (own->chunk != byColumn->chunk ||
                                   own->columns != byColumn->columns)))
          return std::nullopt;
        byColumn = own->reducesRows ? byColumn : &*own;
        totals += own->reducesRows ? 0 : own->columns;
      } else if (node->size % (rows * kPieceAlignment) != 0 ||
                 followsColumnSums(*node, members)) {
        // It runs at a reduction's level, or else has the transforms' length.
        continue;
      }
      longest = std::max(longest, node->size / rows);
      domain.columns = std::gcd(domain.columns, node->size / rows);
    }
    if (byColumn)
      domain.chunk = byColumn->chunk;
    if ((longest != domain.columns && domain.columns % kPieceAlignment != 0) ||
        longest > kMostPieces * domain.columns ||
        transforms > kMostTransforms ||
        (transforms > 1 && bytes > kMostPaddedBytes) ||
        (byColumn &&
         (byColumn->columns != domain.columns ||
          domain.columns > kMostColumnsBesideRows ||
          totals > kMostTotalsBesideRows || !hasEnoughBands(domain))))
      return std::nullopt;
    return domain;
  }

  static bool hasEnoughBands(const KernelDomain &domain) {
    return domain.rows / domain.chunk >= kFewestBandsBothWays ||
           domain.chunk <= kShortChunk;
  }

  static std::optional<KernelDomain> fitReductions(ArrayRef<Node *> members) {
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
    if (byRow && byColumn &&
        (domain.columns > kMostColumnsBothWays || !hasEnoughBands(domain)))
      return std::nullopt;
    return domain;
  }

  /// The domain of one kernel for all of `members`, if there is one.
  std::optional<KernelDomain> findDomain(ArrayRef<Node *> members) const {
    const auto *transform =
        llvm::find_if(members, std::mem_fn(&Node::transforms));
    bool hasPieces = transform != members.end();
    std::optional<KernelDomain> domain =
        hasPieces ? fitTransforms(members, cast<HadamardOp>((*transform)->op))
                  : fitReductions(members);
    if (!domain)
      return std::nullopt;
    hasPieces &= domain->columns % kPieceAlignment == 0;
    auto reduces = [&](bool rows) {
      return llvm::any_of(members, [&](const Node *node) {
        return node->reduction && node->reduction->reducesRows == rows;
      });
    };
    bool byRow = reduces(true), byColumn = reduces(false);

    int64_t positions = domain->rows * domain->columns;
    for (const Node *node : members) {
      std::optional<Level> level;
      auto consider = [&](Level candidate, int64_t size) {
        if (!level && node->size == size &&
            readsInPlace(*node, candidate, members, *domain))
          level = candidate;
      };
      consider(Level::Element, positions);
      if (hasPieces && !isByPiece(node->op) && node->size > positions)
        consider(Level::Element, node->size / positions * positions);
      if (byRow)
        consider(Level::Row, domain->rows);
      if (byColumn)
        consider(Level::Column, positions / domain->chunk);
      bool needsElements = node->transforms() || isByPiece(node->op);
      if (!level || (needsElements && level != Level::Element))
        return std::nullopt;
      domain->levels.push_back(!node->reduction               ? *level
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
    auto isInOwnRow = [&](const Node::Read &read) {
      return !llvm::is_contained(members, getNode(read.root)) ||
             (level == Level::Element &&
              read.position.floorDiv(shapeOf(read.root).back()) ==
                  own.floorDiv(node.size / domain.rows));
    };
    auto isAtHand = [&](const Node::Read &read) {
      const auto *member = llvm::find(members, getNode(read.root));
      if (member == members.end() || (*member)->transforms())
        return true;
      bool isSame = read.position == own && sizeOf(read.root) == node.size;
      // Only a transform takes all pieces at once.
      if (isByPiece((*member)->op))
        return node.transforms() && isSame &&
               shapeOf((*member)->op->getOperand(0)).back() == domain.columns;
      Level source = domain.levels[member - members.begin()];
      if (source == level)
        return isSame;
      return source == Level::Row && level == Level::Element &&
             read.position == own.floorDiv(node.size / domain.rows);
    };
    return llvm::all_of(node.rowReads, isInOwnRow) &&
           llvm::all_of(node.reads, isAtHand);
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
    if ((needsTransform &&
         llvm::none_of(members, std::mem_fn(&Node::transforms))) ||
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
  bool wrapsPieces = false;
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
