#include "cuda/Communicators.h"

#include "links/Supervisor.h"

#include <bit>
#include <dlfcn.h>
#include <nccl.h>

namespace quipc::runtime::cuda {
namespace {

/// NCCL is large, and loaded only for several ranks.
class Nccl {
  static void *open() {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library)
      throw Error(QUIPC_DEVICE_ERROR, "cannot load NCCL: ", dlerror());
    return library;
  }

  template <typename Function>
  Function *find(const char *symbol) const {
    void *address = dlsym(library, symbol);
    if (!address)
      throw Error(QUIPC_DEVICE_ERROR,
                  "quipc needs NCCL 2.28 or newer, and this one has no ",
                  symbol);
    return reinterpret_cast<Function *>(address);
  }

  void *library = open();

public:
#define QUIPC_NCCL(symbol) (find<decltype(symbol)>(#symbol))
  decltype(&ncclGetUniqueId) getUniqueId = QUIPC_NCCL(ncclGetUniqueId);
  decltype(&ncclCommInitRank) initRank = QUIPC_NCCL(ncclCommInitRank);
  decltype(&ncclAllReduce) allReduce = QUIPC_NCCL(ncclAllReduce);
  decltype(&ncclAllGather) allGather = QUIPC_NCCL(ncclAllGather);
  decltype(&ncclReduceScatter) reduceScatter = QUIPC_NCCL(ncclReduceScatter);
  decltype(&ncclCommGetAsyncError) getAsyncError =
      QUIPC_NCCL(ncclCommGetAsyncError);
  decltype(&ncclGetErrorString) getErrorString = QUIPC_NCCL(ncclGetErrorString);
  decltype(&ncclCommRevoke) revoke = QUIPC_NCCL(ncclCommRevoke);
  decltype(&ncclCommAbort) abort = QUIPC_NCCL(ncclCommAbort);
  decltype(&ncclCommDestroy) destroy = QUIPC_NCCL(ncclCommDestroy);
#undef QUIPC_NCCL
};

const Nccl &nccl() {
  static const Nccl loaded;
  return loaded;
}

void checkNccl(ncclResult_t result, const char *action) {
  if (result != ncclSuccess)
    throw Error(QUIPC_DEVICE_ERROR, "NCCL cannot ", action, ": ",
                nccl().getErrorString(result),
                ". Set NCCL_DEBUG=WARN for its reason");
}

ncclDataType_t ncclType(fb::DType dtype) {
  switch (dtype) {
  case fb::DType::U8:
    return ncclUint8;
  case fb::DType::I8:
    return ncclInt8;
  case fb::DType::I32:
    return ncclInt32;
  case fb::DType::I64:
    return ncclInt64;
  case fb::DType::F16:
    return ncclFloat16;
  case fb::DType::BF16:
    return ncclBfloat16;
  case fb::DType::F32:
    return ncclFloat32;
  default:
    return ncclFloat64;
  }
}

ncclRedOp_t ncclOperation(fb::Combiner combiner) {
  if (combiner == fb::Combiner::Sum)
    return ncclSum;
  return combiner == fb::Combiner::Max ? ncclMax : ncclMin;
}

ncclResult_t callNccl(const Collective &call, ncclComm_t handle,
                      cudaStream_t stream) {
  ncclDataType_t type = ncclType(call.dtype);
  if (call.kind == fb::Operation::AllGather)
    return nccl().allGather(call.source, call.destination, call.count, type,
                            handle, stream);
  auto *reduce = call.kind == fb::Operation::AllReduce ? nccl().allReduce
                                                       : nccl().reduceScatter;
  return reduce(call.source, call.destination, call.count, type,
                ncclOperation(call.combiner), handle, stream);
}

/// Unlike std::async's, this future can be abandoned.
template <typename Call>
auto detach(int ordinal, Call call) {
  std::packaged_task task([ordinal, call = std::move(call)] {
    check(cudaSetDevice(ordinal), "use cuda:", ordinal);
    return call();
  });
  auto future = task.get_future();
  std::thread(std::move(task)).detach();
  return future;
}

std::string absence(const Options &options, const char *action) {
  return fb::concat("another rank has stalled or died: rank ", options.rank,
                    " waited ", options.timeout.count(), " s for all ",
                    options.ranks, " to ", action);
}

void revokeHandle(ncclComm_t handle) {
  nccl().revoke(handle, NCCL_REVOKE_DEFAULT);
}
void abortHandle(ncclComm_t handle) { nccl().abort(handle); }

using Joined = Owned<ncclComm_t, abortHandle>;

std::future<Joined> join(const Options &options, size_t stage) {
  return detach(options.ordinals[stage],
                [id = std::bit_cast<ncclUniqueId>(options.ncclIds[stage]),
                 ranks = static_cast<int>(options.ranks),
                 rank = static_cast<int>(options.rank)] {
                  ncclComm_t handle = nullptr;
                  checkNccl(nccl().initRank(&handle, ranks, id, rank),
                            "join the other ranks");
                  return Joined(handle);
                });
}

} // namespace

NcclId makeNcclId() {
  ncclUniqueId id{};
  checkNccl(nccl().getUniqueId(&id), "make an id");
  return std::bit_cast<NcclId>(id);
}

Communicators::Communicators(const Options &options) : options(options) {
  std::vector<Joined> joined;
  // One by one, in the same order on all ranks.
  for (size_t stage = 0; stage < options.ncclIds.size(); ++stage) {
    std::future<Joined> joining = join(options, stage);
    if (joining.wait_for(options.timeout) != std::future_status::ready)
      throw Error(QUIPC_ABORTED, absence(options, "start"));
    joined.push_back(joining.get());
  }
  handles.reserve(joined.size());
  for (Joined &handle : joined)
    handles.push_back(handle.release());
}

Communicators::~Communicators() {
  if (interruption.valid())
    revokeAll();
  for (size_t stage = 0; stage < handles.size(); ++stage)
    closings.push_back(
        detach(options.ordinals[stage],
               [handle = handles[stage]] { nccl().destroy(handle); }));
  Deadline deadline = deadlineIn(options.timeout);
  for (const std::future<void> &closing : closings)
    closing.wait_until(deadline);
}

void Communicators::enqueue(size_t stage, const Collective &collective,
                            cudaStream_t stream) {
  std::scoped_lock lock(mutex);
  if (handles.empty())
    throw Error(QUIPC_ABORTED, "the ranks have been aborted");
  capturingStage = stage;
  captureDeadline = deadlineIn(options.timeout);
  ncclResult_t result = callNccl(collective, handles[stage], stream);
  if (captureDeadline.exchange(never) < Clock::now())
    throw Error(QUIPC_ABORTED, absence(options, "connect"));
  checkNccl(result, "add a collective");
}

void Communicators::interruptCapture(Supervisor &supervisor) {
  if (Clock::now() <= captureDeadline.load() || interruption.valid())
    return;
  supervisor.abort(absence(options, "connect"));
  interruption =
      detach(options.ordinals[capturingStage],
             [handle = handles[capturingStage]] { revokeHandle(handle); });
}

void Communicators::patrol(Supervisor &supervisor) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock)
    return interruptCapture(supervisor);
  bool mustStop = interruption.valid();
  for (size_t stage = 0; stage < handles.size(); ++stage) {
    ncclResult_t state = ncclSuccess;
    nccl().getAsyncError(handles[stage], &state);
    bool hasFailed = state != ncclSuccess && state != ncclInProgress;
    if (hasFailed)
      supervisor.abort(fb::concat(
          "another rank has stalled or died: NCCL tells ",
          supervisor.nameOf(stage), ": ", nccl().getErrorString(state)));
    mustStop |= hasFailed || supervisor.waitsForRanks(stage);
  }
  // Only after the abort, since a collective that is cut short leaves any
  // values.
  if (mustStop && supervisor.isAborted())
    revokeAll();
}

/// Side by side, as each may wait for work that waits for the others. Revoking
/// ends the running collectives; aborting ends the queued ones too, and then
/// blocks until their graphs are gone.
void Communicators::revokeAll() {
  for (size_t stage = 0; stage < handles.size(); ++stage)
    closings.push_back(
        detach(options.ordinals[stage],
               [handle = handles[stage], earlier = interruption] {
                 if (earlier.valid())
                   earlier.wait();
                 revokeHandle(handle);
                 abortHandle(handle);
               }));
  handles.clear();
}

} // namespace quipc::runtime::cuda
