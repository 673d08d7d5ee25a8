// Stands in for CUDA's runtime.

#include "Objects.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

namespace quipc::recording {
namespace {

/// When some work was done, by its stream's `milliseconds`.
using Done = std::shared_future<double>;

constexpr int multiprocessors = 132;

thread_local int current = 0;
thread_local bool isCapturing = false;
/// A stream's own clock, which the load of the real machine does not affect.
thread_local double milliseconds = 0;

struct Allocation {
  size_t bytes;
  int gpu;
};

struct Node {
  Work work;
  std::optional<cudaMemsetParams> memset;
  std::list<Node> *chain;
  /// It depends on no other node, like those of NCCL.
  std::optional<cudaHostNodeParams> host{};

  auto position() {
    return std::ranges::find(*chain, this, [](Node &node) { return &node; });
  }
};

/// It runs its nodes one after another, as CUDA is free to.
struct Graph : Object {
  std::list<Node> nodes;
};

Node &nodeOf(cudaGraphNode_t handle) {
  return *reinterpret_cast<Node *>(handle);
}

cudaError_t listNodes(auto first, auto end, cudaGraphNode_t *nodes,
                      size_t *count) {
  for (*count = 0; first != end; ++first, ++*count)
    if (nodes)
      nodes[*count] = reinterpret_cast<cudaGraphNode_t>(&*first);
  return failsNow() ? cudaErrorUnknown : cudaSuccess;
}

struct Event : Object {
  Done done;
};

class Queue {
public:
  ~Queue() { push(nullptr); }

  Done push(Work work) {
    std::scoped_lock lock(mutex);
    works.emplace_back(std::move(work), std::promise<double>());
    changed.notify_one();
    return works.back().second.get_future();
  }

  void drain() {
    push([] {}).wait();
  }

private:
  void serve() {
    for (std::unique_lock lock(mutex);; lock.lock()) {
      changed.wait(lock, [&] { return !works.empty(); });
      auto [work, done] = std::move(works.front());
      works.pop_front();
      lock.unlock();
      if (!work)
        return;
      work();
      done.set_value(milliseconds);
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::list<std::pair<Work, std::promise<double>>> works;

  std::jthread worker{[this] { serve(); }};
};

std::mutex streamsMutex;
std::set<struct Stream *> streams;

struct Stream : Object {
  Stream() {
    std::scoped_lock lock(streamsMutex);
    streams.insert(this);
  }
  ~Stream() override {
    std::scoped_lock lock(streamsMutex);
    streams.erase(this);
  }

  Queue queue;
  std::unique_ptr<Graph> capture;
};

std::mutex mutex;
std::vector<std::string> misuses;
std::map<const char *, Allocation> allocations;
std::set<std::pair<int, int>> peers;
std::array<Queue, gpuCount> defaultQueues;

Queue &queueOf(cudaStream_t stream, Caller caller = Caller::current()) {
  return stream ? use<Stream>(stream, caller).queue : defaultQueues[current];
}

std::list<Node> *capturedBy(cudaStream_t stream) {
  return stream && peek<Stream>(stream).capture
             ? &peek<Stream>(stream).capture->nodes
             : nullptr;
}

cudaError_t allocate(void **pointer, size_t bytes, int gpu) {
  if (failsNow())
    return cudaErrorMemoryAllocation;
  if (isCapturing)
    misuse("an allocation during a capture");
  constexpr size_t alignment = 256;
  *pointer = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  std::memset(*pointer, 0xAB, bytes);
  std::scoped_lock lock(mutex);
  allocations[static_cast<char *>(*pointer)] = {bytes, gpu};
  ++tally().allocations;
  ++tally().liveObjects;
  tally().pinnedBytes += gpu == host ? bytes : 0;
  return cudaSuccess;
}

/// As in CUDA, this waits for all the work that could use the memory.
cudaError_t release(void *pointer, int gpu) {
  for (std::scoped_lock lock(streamsMutex); Stream *stream : streams)
    if (gpu == host || stream->gpu == gpu)
      stream->queue.drain();
  if (ownerOf(pointer) != gpu)
    misuse("freeing memory from elsewhere");
  std::scoped_lock lock(mutex);
  size_t bytes =
      allocations.extract(static_cast<char *>(pointer)).mapped().bytes;
  --tally().liveObjects;
  tally().pinnedBytes -= gpu == host ? bytes : 0;
  std::free(pointer);
  return cudaSuccess;
}

} // namespace

int ownerOf(const void *pointer, size_t bytes) {
  std::scoped_lock lock(mutex);
  const auto *address = static_cast<const char *>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin())
    return unknown;
  auto [start, allocation] = *std::prev(after);
  return address + std::max<size_t>(bytes, 1) <= start + allocation.bytes
             ? allocation.gpu
             : unknown;
}

std::string describeAddress(const void *pointer) {
  if (ownerOf(pointer) == unknown)
    return "";
  std::scoped_lock lock(mutex);
  const auto *address = static_cast<const char *>(pointer);
  auto [start, allocation] = *std::prev(allocations.upper_bound(address));
  return "[" + std::to_string(allocation.bytes) + "+" +
         std::to_string(address - start) + "]";
}

void logLaunch(const std::string &line) {
  if (const char *path = std::getenv("QUIPC_LAUNCH_LOG"))
    std::ofstream(path, std::ios::app) << line << "\n";
}

bool canRead(int reader, int owner) {
  std::scoped_lock lock(mutex);
  return owner == reader || owner == host || peers.contains({reader, owner});
}

Faults &faults() {
  static Faults held;
  return held;
}

Tally &tally() {
  static Tally held;
  return held;
}

std::vector<std::string> takeMisuses() {
  std::scoped_lock lock(mutex);
  return std::exchange(misuses, {});
}

void reset() {
  std::scoped_lock lock(mutex);
  faults() = {};
  peers.clear();
  Tally &counts = tally();
  counts.calls = counts.instantiations = counts.graphLaunches = 0;
  counts.allocations = counts.peerReads = counts.blockingNodes =
      counts.filledBytes = counts.hostCalls = 0;
}

int currentGpu() { return current; }

void misuse(const std::string &what, Caller caller) {
  std::scoped_lock lock(mutex);
  misuses.push_back(what + " under GPU " + std::to_string(current) + " in " +
                    caller.function_name());
}

void takeTime(double amount) { milliseconds += amount; }

bool failsNow() { return ++tally().calls == faults().failingCall; }

void useMemory(const void *pointer, Caller caller) {
  if (int owner = ownerOf(pointer); owner != current)
    misuse("memory of GPU " + std::to_string(owner), caller);
}

bool enqueue(cudaStream_t stream, Work work, Caller caller) {
  Queue &queue = queueOf(stream, caller);
  if (failsNow())
    return false;
  if (std::list<Node> *chain = capturedBy(stream))
    chain->push_back({std::move(work), std::nullopt, chain});
  else
    queue.push(std::move(work));
  return true;
}

} // namespace quipc::recording

using namespace quipc::recording;

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" {

const char *cudaGetErrorString(cudaError_t) { return "a planted fault"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
  *count = gpuCount;
  return outcome(!failsNow());
}
cudaError_t cudaInitDevice(int, unsigned, unsigned) {
  return outcome(!failsNow());
}
cudaError_t cudaGetDevice(int *gpu) {
  *gpu = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int gpu) {
  current = gpu;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor
               ? faults().majorCapability
           : attribute == cudaDevAttrMultiProcessorCount ? multiprocessors
                                                         : 0;
  return outcome(!failsNow());
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
  properties->multiProcessorCount = multiprocessors;
  return outcome(!failsNow());
}

cudaError_t cudaDeviceCanAccessPeer(int *isPossible, int, int) {
  *isPossible = !faults().hasNoPeerAccess;
  return outcome(!failsNow());
}
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  if (failsNow() || faults().hasNoPeerAccess || peer == current)
    return cudaErrorInvalidDevice;
  std::scoped_lock lock(mutex);
  return peers.emplace(current, peer).second
             ? cudaSuccess
             : cudaErrorPeerAccessAlreadyEnabled;
}
cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  std::scoped_lock lock(mutex);
  return outcome(peers.erase({current, peer}));
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  return allocate(pointer, bytes, current);
}
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  if (!(flags & cudaHostAllocPortable))
    misuse("pinned memory for one GPU alone");
  return allocate(pointer, bytes, host);
}
// These GPUs say that they cannot address registered memory.
cudaError_t cudaHostRegister(void *, size_t, unsigned) {
  return cudaErrorNotSupported;
}
cudaError_t cudaHostUnregister(void *) { return cudaErrorNotSupported; }
cudaError_t cudaDeviceSynchronize() { return cudaErrorNotSupported; }
cudaError_t cudaFree(void *pointer) { return release(pointer, current); }
cudaError_t cudaFreeHost(void *pointer) { return release(pointer, host); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes,
                                     const void *pointer) {
  attributes->device = ownerOf(pointer);
  attributes->type =
      attributes->device >= 0 ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  return outcome(!failsNow());
}
cudaError_t cudaMemsetAsync(void *pointer, int value, size_t bytes,
                            cudaStream_t stream) {
  useMemory(pointer);
  if (!enqueue(stream, [=] { std::memset(pointer, value, bytes); }))
    return cudaErrorUnknown;
  if (std::list<Node> *chain = capturedBy(stream))
    chain->back().memset = {pointer, 0,     static_cast<unsigned>(value),
                            1,       bytes, 1};
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t bytes,
                            cudaMemcpyKind, cudaStream_t stream) {
  int from = ownerOf(source, bytes), to = ownerOf(destination, bytes);
  if (std::max(from, to) != current ||
      (std::min(from, to) > host && from != to))
    misuse("a copy that is not this GPU's own");
  ++tally().copies;
  if (!enqueue(stream, [=] { std::memcpy(destination, source, bytes); }))
    return cudaErrorUnknown;
  // CUDA is done with pageable memory when it returns.
  if (from == unknown || to == unknown)
    queueOf(stream).drain();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  return outcome(create<Stream>(stream));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  destroy(stream);
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  queueOf(stream).drain();
  return outcome(!failsNow());
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return queueOf(stream).push([] {}).wait_for(std::chrono::seconds(
             faults().peersHang ? 1 : 60)) == std::future_status::ready
             ? outcome(!failsNow())
             : cudaErrorNotReady;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned) {
  return outcome(enqueue(stream, [done = peek<Event>(event).done] {
    if (done.valid())
      done.wait();
  }));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  return outcome(create<Event>(event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  destroy(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (failsNow())
    return cudaErrorUnknown;
  use<Event>(event).done = queueOf(stream).push([] {});
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const Event &event = peek<Event>(handle);
  if (event.gpu == faults().brokenGpu)
    return cudaErrorIllegalAddress;
  return !event.done.valid() || event.done.wait_for(std::chrono::seconds(0)) ==
                                    std::future_status::ready
             ? cudaSuccess
             : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float *time, cudaEvent_t start,
                                 cudaEvent_t end) {
  *time = static_cast<float>(use<Event>(end).done.get() -
                             use<Event>(start).done.get());
  return outcome(!failsNow());
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeThreadLocal)
    misuse("a capture that disturbs other threads");
  if (failsNow())
    return cudaErrorUnknown;
  use<Stream>(stream).capture = std::make_unique<Graph>();
  isCapturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream,
                                                cudaGraphNode_t *,
                                                const cudaGraphEdgeData *,
                                                size_t, unsigned) {
  use(stream);
  return outcome(!failsNow());
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus *,
                                     unsigned long long *, cudaGraph_t *,
                                     const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **,
                                     size_t *count) {
  use(stream);
  *count = 0;
  return outcome(!failsNow());
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  std::unique_ptr<Object> captured = std::move(use<Stream>(stream).capture);
  isCapturing = false;
  if (failsNow())
    return cudaErrorUnknown;
  *graph = reinterpret_cast<cudaGraph_t>(captured.release());
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes,
                              size_t *count) {
  std::list<Node> &chain = use<Graph>(graph).nodes;
  return listNodes(chain.begin(), chain.end(), nodes, count);
}
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node,
                                         cudaGraphNode_t *nodes,
                                         cudaGraphEdgeData *, size_t *count) {
  auto at = nodeOf(node).position();
  return listNodes(at == at->chain->begin() || at->host ? at : std::prev(at),
                   at, nodes, count);
}
// The chain alone orders the nodes.
cudaError_t cudaGraphNodeGetDependentNodes(cudaGraphNode_t, cudaGraphNode_t *,
                                           cudaGraphEdgeData *, size_t *count) {
  *count = 0;
  return outcome(!failsNow());
}
cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node,
                                 cudaGraphNodeType *type) {
  *type = nodeOf(node).memset ? cudaGraphNodeTypeMemset
          : nodeOf(node).host ? cudaGraphNodeTypeHost
                              : cudaGraphNodeTypeKernel;
  return outcome(!failsNow());
}
cudaError_t cudaGraphMemsetNodeGetParams(cudaGraphNode_t node,
                                         cudaMemsetParams *memset) {
  *memset = *nodeOf(node).memset;
  return outcome(!failsNow());
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function,
                               void *data) {
  if (!enqueue(stream, [=] { function(data); }))
    return cudaErrorUnknown;
  capturedBy(stream)->back().host = {function, data};
  return cudaSuccess;
}
cudaError_t cudaGraphHostNodeGetParams(cudaGraphNode_t node,
                                       cudaHostNodeParams *call) {
  *call = *nodeOf(node).host;
  return outcome(!failsNow());
}
/// Only for the fill kernel.
CUresult cuGraphAddKernelNode(cudaGraphNode_t *, cudaGraph_t graph,
                              const cudaGraphNode_t *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *fill) {
  use(reinterpret_cast<const Kernel *>(fill->kern)->library);
  useMemory(argument<void *>(fill->kernelParams, 0));
  std::list<Node> &chain = use<Graph>(graph).nodes;
  chain.insert(count ? std::next(nodeOf(*after).position()) : chain.begin(),
               {[bytes = argument<size_t>(fill->kernelParams, 2)] {
                  tally().filledBytes += bytes;
                },
                std::nullopt, &chain});
  return driver(!failsNow());
}
cudaError_t cudaGraphDestroyNode(cudaGraphNode_t node) {
  nodeOf(node).chain->erase(nodeOf(node).position());
  return outcome(!failsNow());
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  destroy(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long) {
  if (!create<Graph>(executable))
    return cudaErrorUnknown;
  use<Graph>(*executable).nodes = use<Graph>(graph).nodes;
  ++tally().instantiations;
  tally().blockingNodes +=
      std::ranges::count_if(use<Graph>(graph).nodes, [](const Node &node) {
        return node.memset || node.host;
      });
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  destroy(executable);
  return cudaSuccess;
}
cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  use(executable);
  return outcome(enqueue(stream, [] {}));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  long launch = ++tally().graphLaunches;
  double pause = faults().pauseIn ? faults().pauseIn(launch) : 0;
  bool isBroken = current == faults().brokenGpu;
  return outcome(enqueue(stream, [=, nodes = use<Graph>(executable).nodes] {
    takeTime(pause);
    if (!isBroken)
      for (const Node &node : nodes)
        node.work();
  }));
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
