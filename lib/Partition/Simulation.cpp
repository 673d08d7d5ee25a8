//===- Simulation.cpp - Plays a program through on all devices ------------===//

#include "quipc/Partition/Simulation.h"
#include "dialects/Exec/ExecOps.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

static int64_t getBytes(Value view) {
  return quip::bytesOf(cast<MemRefType>(view.getType()));
}

namespace {
class Simulation {
public:
  explicit Simulation(ModuleOp module)
      : channels(quip::kChannels.get(module)), queues(channels.size()),
        costs(module) {}

  void addDevice(func::FuncOp program) {
    Device &device = devices.emplace_back();
    llvm::append_range(device.commands,
                       program.getOps<qexec::CommandOpInterface>());
  }

  FailureOr<Timeline> run() {
    for (bool moves = true; std::exchange(moves, false);) {
      for (auto [number, device] : llvm::enumerate(devices)) {
        while (Operation *command = device.getNext()) {
          if (failed(check(command, static_cast<int64_t>(number))))
            return failure();
          if (!tryRunning(command, device))
            break;
          moves = true;
        }
      }
    }
    for (auto [number, device] : llvm::enumerate(devices))
      if (Operation *command = device.getNext())
        return command->emitOpError()
               << "would keep device " << number << " waiting for ever";
    for (const Queue &queue : queues)
      if (queue.receipts.size() < queue.messages.size())
        return queue.messages.back().send->emitOpError(
            "sends what is never received");
    Timeline timeline;
    for (Device &device : devices)
      timeline.push_back(std::move(device.beginnings));
    return timeline;
  }

private:
  struct Device {
    Operation *getNext() const {
      return beginnings.size() < commands.size() ? commands[beginnings.size()]
                                                 : nullptr;
    }

    std::vector<Operation *> commands;
    std::vector<double> beginnings;
    double now = 0;
  };
  struct Message {
    qexec::SendOp send;
    double arrival;
  };
  struct Queue {
    std::vector<Message> messages;
    std::vector<double> receipts;
  };

  LogicalResult check(Operation *command, int64_t device) const {
    auto send = dyn_cast<qexec::SendOp>(command);
    auto receive = dyn_cast<qexec::ReceiveOp>(command);
    if (!send && !receive)
      return success();
    auto number =
        static_cast<size_t>(send ? send.getChannel() : receive.getChannel());
    int64_t bytes = getBytes(command->getOperand(0));
    if (number >= channels.size() || bytes > channels[number].getBytes() ||
        device != (send ? channels[number].getSender()
                        : channels[number].getReceiver()))
      return command->emitOpError("does not fit its channel");
    const Queue &queue = queues[number];
    if (send || queue.receipts.size() == queue.messages.size())
      return success();
    qexec::SendOp sent = queue.messages[queue.receipts.size()].send;
    if (getBytes(sent.getData()) != bytes ||
        sent.getMicroBatch() != receive.getMicroBatch())
      return command->emitOpError(
          "expects another size or micro-batch than is sent");
    return success();
  }

  bool tryRunning(Operation *command, Device &device) {
    bool runs = TypeSwitch<Operation *, bool>(command)
                    .Case<qexec::SendOp, qexec::ReceiveOp, qexec::AgreeOp>(
                        [&](auto link) { return tryLink(link, device); })
                    .Default(true);
    if (runs) {
      device.beginnings.push_back(device.now);
      device.now += costs.estimateCommand(command);
    }
    return runs;
  }

  bool tryLink(qexec::SendOp send, Device &device) {
    Queue &queue = queues[send.getChannel()];
    int64_t reused =
        std::ssize(queue.messages) - channels[send.getChannel()].getSlots();
    if (reused >= std::ssize(queue.receipts))
      return false;
    double begin =
        reused < 0 ? device.now : std::max(device.now, queue.receipts[reused]);
    queue.messages.push_back(
        {send, begin + CostModel::cross(getBytes(send.getData()))});
    return true;
  }

  bool tryLink(qexec::ReceiveOp receive, Device &device) {
    Queue &queue = queues[receive.getChannel()];
    if (queue.receipts.size() == queue.messages.size())
      return false;
    device.now =
        std::max(device.now, queue.messages[queue.receipts.size()].arrival);
    queue.receipts.push_back(device.now);
    return true;
  }

  bool tryLink(qexec::AgreeOp, Device &device) {
    if (llvm::any_of(devices, [](const Device &other) {
          return !isa_and_nonnull<qexec::AgreeOp>(other.getNext());
        }))
      return false;
    // All pass it together.
    for (const Device &other : devices)
      device.now = std::max(device.now, other.now);
    for (Device &other : devices)
      if (&other != &device)
        other.beginnings.push_back(other.now = device.now);
    return true;
  }

  SmallVector<quip::ChannelAttr> channels;
  std::vector<Queue> queues;
  std::vector<Device> devices;
  CostModel costs;
};
} // namespace

FailureOr<Timeline> quipc::simulate(ModuleOp module, StringRef program) {
  Simulation simulation(module);
  for (ModuleOp device : getDeviceModules(module)) {
    auto function = device.lookupSymbol<func::FuncOp>(program);
    if (!function)
      return device.emitError() << "this device lacks the program " << program;
    simulation.addDevice(function);
  }
  return simulation.run();
}
