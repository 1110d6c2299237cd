// NCCL's communicators: how they start and end.
#include <random>
#include <set>

#include "communicators.h"

namespace sim {

struct UniqueId {
  char text[128];
};

static std::vector<Communicator *> communicators;  // They are kept, so that tests can ask.
static pid_t communicators_owner;

// Every rank's `own`, in rank order. Empty if a rank has gone.
static std::vector<Bytes> share(const Communicator &comm, const Bytes &own) {
  std::deque<Transfer> transfers;
  for (int socket : comm.sockets) {
    if (socket < 0) continue;
    transfers.push_back(Transfer::send(socket, own));
    transfers.push_back(Transfer::receive(socket));
  }
  if (!carry_out(transfers)) return {};
  std::vector<Bytes> all;
  for (const Transfer &transfer : transfers)
    if (!transfer.sends) all.push_back(transfer.message());
  all.insert(all.begin() + comm.rank, own);
  return all;
}

static int peer_has_gone() { return refuse(NCCL_REMOTE_ERROR, "remote process exited"); }

// A peer may still need this rank's part of a collective, and a real one would then wait for ever.
static void check_nothing_is_cut_off(const Communicator &comm, const char *by) {
  if (!getenv("FAKE_STRICT_EXIT") || comm.size == 1) return;
  Locked locked;
  for (const Operation &launch : comm.unfinished)
    if (!host_knows_finished(launch))
      return fault(std::string(by) + " cuts off " + describe(launch) + ", which may be running");
}

static void check_at_exit() {
  if (getpid() != communicators_owner) return;
  for (const Communicator *comm : communicators)
    if (comm->state == Communicator::OPEN) check_nothing_is_cut_off(*comm, "the exit");
}

static int start(Communicator **result, const std::string &name, int rank, int size) {
  auto *comm = *result = new Communicator{name, rank, size};
  {
    Locked locked;
    if (communicators.empty()) atexit(check_at_exit);
    communicators_owner = getpid();
    communicators.push_back(comm);
  }
  if (dry_run()) return NCCL_SUCCESS;
  comm->sockets = connect_ranks(name, rank, size);
  if (comm->sockets.empty()) return peer_has_gone();

  const char *host = getenv("NCCL_HOSTID");
  std::vector<Bytes> gpus = share(*comm, std::to_string(current_device) + (host ? host : ""));
  if (gpus.empty()) return peer_has_gone();
  if (std::set<Bytes>(gpus.begin(), gpus.end()).size() < gpus.size())
    return refuse(NCCL_INVALID_USAGE, "Duplicate GPU detected: two ranks are on one device");
  return NCCL_SUCCESS;
}

static void end(Communicator &comm, Communicator::State state) {
  comm.state = state;
  // Not `close`: another thread may be waiting on them, and must be woken.
  for (int socket : comm.sockets)
    if (socket >= 0) shutdown(socket, SHUT_RDWR);
}

}  // namespace sim

using namespace sim;

extern "C" {

// The state of the communicator that was made `index`th, or -1 if there are fewer.
int sim_communicator_state(size_t index) {
  Locked locked;
  return index < communicators.size() ? int(communicators[index]->state) : -1;
}

int ncclGetVersion(int *version) {
  *version = NCCL_VERSION;
  return NCCL_SUCCESS;
}

const char *ncclGetErrorString(int) { return last_refusal(); }
const char *ncclGetLastError(Communicator *) { return last_refusal(); }

int ncclGetUniqueId(UniqueId *id) {
  std::random_device random;
  *id = {};
  snprintf(id->text, sizeof id->text, "%x%x", random(), random());
  return NCCL_SUCCESS;
}

int ncclCommInitRank(Communicator **comm, int size, UniqueId id, int rank) {
  return start(comm, id.text, rank, size);
}

int ncclCommInitRankConfig(Communicator **comm, int size, UniqueId id, int rank, void *) {
  return start(comm, id.text, rank, size);
}

int ncclCommSplit(Communicator *parent, int color, int key, Communicator **comm, void *) {
  if (dry_run()) {
    fault("a dry run cannot split a communicator, since it hears from no other rank");
    return NCCL_INVALID_USAGE;
  }
  int own[] = {color, key};
  std::vector<Bytes> choices = share(*parent, Bytes((const char *)own, sizeof own));
  if (choices.empty()) return peer_has_gone();
  parent->splits++;
  *comm = nullptr;
  if (color < 0) return NCCL_SUCCESS;

  std::set<std::pair<int, int>> members;  // By key, and then by rank in the parent.
  for (int rank = 0; rank < parent->size; rank++) {
    const int *choice = reinterpret_cast<const int *>(choices[rank].data());
    if (choice[0] == color) members.emplace(choice[1], rank);
  }
  int rank = std::distance(members.begin(), members.find({key, parent->rank}));
  std::string name = parent->name + "/" + std::to_string(parent->splits);
  return start(comm, name + "/" + std::to_string(color), rank, members.size());
}

int ncclCommCount(Communicator *comm, int *size) {
  *size = comm->size;
  return NCCL_SUCCESS;
}

int ncclCommUserRank(Communicator *comm, int *rank) {
  *rank = comm->rank;
  return NCCL_SUCCESS;
}

int ncclCommGetAsyncError(Communicator *comm, int *error) {
  *error = comm->error;
  return NCCL_SUCCESS;
}

int ncclCommFinalize(Communicator *comm) {
  Locked locked;
  for (const Operation &launch : comm->unfinished)
    if (!host_knows_finished(launch)) host_waits_for(launch);
  return NCCL_SUCCESS;
}

int ncclCommDestroy(Communicator *comm) {
  ncclCommFinalize(comm);
  end(*comm, Communicator::DESTROYED);
  return NCCL_SUCCESS;
}

int ncclCommAbort(Communicator *comm) {
  check_nothing_is_cut_off(*comm, "an abort");
  end(*comm, Communicator::ABORTED);
  return NCCL_SUCCESS;
}
}
