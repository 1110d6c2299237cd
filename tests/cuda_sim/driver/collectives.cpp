// NCCL's collectives, sends and receives.
//
// A group is one launch on each of its streams. Unlike a real one it blocks the host until the
// peers have come, but the race check is not told so. Each message says which call it is for, so
// ranks that make different calls get an error, where real ones would hang or mix their data.
#include <utility>

#include "communicators.h"
#include "reductions.h"

namespace sim {

enum Kind { ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, SEND, RECEIVE };

constexpr const char *KIND_NAMES[] = {
    "an all-gather", "an all-reduce", "a reduce-scatter", "an all-to-all",
    "a broadcast",   "a reduce",      "a send",           "a receive",
};

struct Call {
  Kind kind;
  const char *source;
  char *target;
  size_t count;  // The elements that go from one rank to one other.
  DataType type;
  Reduction reduction;
  int peer;  // Or the root.
  Communicator *comm;
  void *stream;
  std::vector<Transfer *> arrivals;  // By rank, with null where nothing arrives.

  size_t part_bytes() const { return count * ELEMENT_BYTES[type]; }

  bool goes(int from, int to) const {
    if (kind == SEND) return from == comm->rank && to == peer;
    if (kind == RECEIVE) return from == peer && to == comm->rank;
    if (kind == BROADCAST) return from == peer;
    if (kind == REDUCE) return to == peer;
    return true;
  }

  bool splits_source() const { return kind == REDUCE_SCATTER || kind == ALL_TO_ALL; }
  bool splits_target() const { return kind == ALL_GATHER || kind == ALL_TO_ALL; }
  bool reduces() const { return kind == ALL_REDUCE || kind == REDUCE_SCATTER || kind == REDUCE; }

  size_t source_bytes() const {
    if (kind == RECEIVE || (kind == BROADCAST && comm->rank != peer)) return 0;
    return part_bytes() * (splits_source() ? comm->size : 1);
  }

  size_t target_bytes() const {
    if (kind == SEND || (kind == REDUCE && comm->rank != peer)) return 0;
    return part_bytes() * (splits_target() ? comm->size : 1);
  }

  // What both ends of a message must agree on. It ends with a newline.
  Bytes heading() const {
    bool between_two = kind == SEND || kind == RECEIVE;
    Bytes text = between_two ? "a send or receive" : KIND_NAMES[kind];
    text += " of " + std::to_string(part_bytes()) + " bytes a rank";
    if (reduces()) text += ", type " + std::to_string(type) + ", op " + std::to_string(reduction);
    return text + "\n";
  }

  Bytes part_for(int rank) const {
    return Bytes(source + (splits_source() ? rank * part_bytes() : 0), part_bytes());
  }
};

static thread_local int group_depth = 0;
static thread_local std::vector<Call> group;

static int misuse(const std::string &message) {
  fault(message);
  return refuse(NCCL_INVALID_USAGE, message);
}

// The only overlap that NCCL allows is that this rank's part is already in its place.
static bool overlaps_wrongly(const Call &call) {
  const char *source = call.source;
  const char *target = call.target;
  if (!call.source_bytes() || !call.target_bytes()) return false;
  if (source + call.source_bytes() <= target || target + call.target_bytes() <= source) return false;
  size_t own_offset = call.comm->rank * call.part_bytes();
  if (call.kind == ALL_GATHER) return source != target + own_offset;
  if (call.kind == REDUCE_SCATTER) return target != source + own_offset;
  return call.kind == ALL_TO_ALL || source != target;
}

static int check(const Call &call) {
  std::string name = KIND_NAMES[call.kind];
  if (call.comm->state != Communicator::OPEN)
    return refuse(NCCL_INVALID_USAGE, name + " was called on a communicator that has ended");
  if (call.type >= DATA_TYPES || call.reduction >= REDUCTIONS)
    return misuse("the simulator does not know the type or the operation of " + name);
  Address source = Address(call.source);
  Address target = Address(call.target);
  if ((call.source_bytes() && !is_device_memory(source, source + call.source_bytes())) ||
      (call.target_bytes() && !is_device_memory(target, target + call.target_bytes())))
    return misuse(name + " was given host memory, or memory that has been freed");
  if (overlaps_wrongly(call)) return misuse(name + " has buffers that overlap, but not in place");
  return NCCL_SUCCESS;
}

static void enter_on_streams(const std::vector<Call> &calls) {
  Locked locked;
  counts[NCCL]++;
  for (const Call &call : calls) {
    Operation launch = issue(call.stream, KIND_NAMES[call.kind]);
    access(launch, Address(call.source), Address(call.source) + call.source_bytes(), false);
    access(launch, Address(call.target), Address(call.target) + call.target_bytes(), true);
    std::erase_if(call.comm->unfinished, [&](auto &old) { return old.stream == launch.stream; });
    call.comm->unfinished.push_back(launch);
  }
}

// All sources are read here, before any target is written.
static std::deque<Transfer> plan_transfers(std::vector<Call> &calls) {
  std::deque<Transfer> transfers;
  std::deque<Transfer *> to_self;
  for (Call &call : calls) {
    const Communicator &comm = *call.comm;
    for (int peer = 0; peer < comm.size; peer++) {
      if (call.kind == RECEIVE || !call.goes(comm.rank, peer)) continue;
      transfers.push_back(Transfer::send(comm.sockets[peer], call.heading() + call.part_for(peer)));
      if (peer == comm.rank) {
        transfers.back().done = transfers.back().frame.size();
        to_self.push_back(&transfers.back());
      }
    }
  }
  for (Call &call : calls) {
    const Communicator &comm = *call.comm;
    call.arrivals.resize(comm.size);
    for (int peer = 0; peer < comm.size; peer++) {
      if (call.kind == SEND || !call.goes(peer, comm.rank)) continue;
      if (peer != comm.rank) {
        call.arrivals[peer] = &transfers.emplace_back(Transfer::receive(comm.sockets[peer]));
      } else if (!to_self.empty()) {
        call.arrivals[peer] = to_self.front();
        to_self.pop_front();
      }
    }
  }
  return transfers;
}

static int deliver(const Call &call) {
  std::vector<Bytes> parts;
  Bytes heading = call.heading();
  for (const Transfer *arrival : call.arrivals) {
    if (!arrival) continue;
    Bytes message = arrival->message();
    if (!message.starts_with(heading))
      return misuse("ranks make different calls: " + heading.substr(0, heading.size() - 1) +
                    " meets " + message.substr(0, message.find('\n')));
    parts.push_back(message.substr(heading.size()));
  }
  if (parts.empty()) return NCCL_SUCCESS;
  // A ring ends each part's sum at its owner, so the parts are added up in different orders.
  if (call.kind == REDUCE_SCATTER)
    std::rotate(parts.begin(), parts.begin() + (call.comm->rank + 1) % parts.size(), parts.end());
  if (call.reduces()) parts = {reduce(parts, call.type, call.reduction)};
  for (size_t i = 0; i < parts.size(); i++)
    memcpy(call.target + i * call.part_bytes(), parts[i].data(), call.part_bytes());
  return NCCL_SUCCESS;
}

static int launch(std::vector<Call> calls) {
  enter_on_streams(calls);
  show_python_stack();
  if (dry_run()) return NCCL_SUCCESS;
  std::deque<Transfer> transfers = plan_transfers(calls);
  if (!carry_out(transfers)) {
    for (const Call &call : calls) call.comm->error = NCCL_REMOTE_ERROR;
    return refuse(NCCL_REMOTE_ERROR, "remote process exited, or the communicator was aborted");
  }
  for (const Call &call : calls)
    if (int error = deliver(call)) return error;
  return NCCL_SUCCESS;
}

static int launch_unless_grouped() {
  if (group_depth || group.empty()) return NCCL_SUCCESS;
  return launch(std::exchange(group, {}));
}

static int add(Call call) {
  if (int error = check(call)) return error;
  if (call.count) group.push_back(std::move(call));
  return launch_unless_grouped();
}

}  // namespace sim

using namespace sim;

extern "C" {

int ncclGroupStart() {
  group_depth++;
  return NCCL_SUCCESS;
}

int ncclGroupEnd() {
  if (!group_depth) return misuse("ncclGroupEnd was called outside a group");
  group_depth--;
  return launch_unless_grouped();
}

int ncclAllGather(const char *source, char *target, size_t count, DataType type,
                  Communicator *comm, void *stream) {
  return add({ALL_GATHER, source, target, count, type, SUM, 0, comm, stream});
}

int ncclAlltoAll(const char *source, char *target, size_t count, DataType type, Communicator *comm,
                 void *stream) {
  return add({ALL_TO_ALL, source, target, count, type, SUM, 0, comm, stream});
}

int ncclAllReduce(const char *source, char *target, size_t count, DataType type,
                  Reduction reduction, Communicator *comm, void *stream) {
  return add({ALL_REDUCE, source, target, count, type, reduction, 0, comm, stream});
}

int ncclReduceScatter(const char *source, char *target, size_t count, DataType type,
                      Reduction reduction, Communicator *comm, void *stream) {
  return add({REDUCE_SCATTER, source, target, count, type, reduction, 0, comm, stream});
}

int ncclReduce(const char *source, char *target, size_t count, DataType type, Reduction reduction,
               int root, Communicator *comm, void *stream) {
  return add({REDUCE, source, target, count, type, reduction, root, comm, stream});
}

int ncclBroadcast(const char *source, char *target, size_t count, DataType type, int root,
                  Communicator *comm, void *stream) {
  return add({BROADCAST, source, target, count, type, SUM, root, comm, stream});
}

int ncclBcast(char *buffer, size_t count, DataType type, int root, Communicator *comm,
              void *stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclSend(const char *source, size_t count, DataType type, int peer, Communicator *comm,
             void *stream) {
  return add({SEND, source, nullptr, count, type, SUM, peer, comm, stream});
}

int ncclRecv(char *target, size_t count, DataType type, int peer, Communicator *comm,
             void *stream) {
  return add({RECEIVE, nullptr, target, count, type, SUM, peer, comm, stream});
}
}
