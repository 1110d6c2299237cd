// What communicators.cpp and collectives.cpp share.
#pragma once

#include "peers.h"

namespace sim {

// Values of ncclResult_t.
enum { NCCL_SUCCESS = 0, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5, NCCL_REMOTE_ERROR = 6 };

struct Communicator {
  enum State { OPEN, DESTROYED, ABORTED };  // In the order of `fakegpu.communicators()`.

  std::string name;  // The same on all its ranks.
  int rank;
  int size;
  std::vector<int> sockets;  // By rank. Empty in a dry run, which has no peers.
  std::atomic<State> state = OPEN;
  std::atomic<int> error = NCCL_SUCCESS;
  int splits = 0;
  std::vector<Operation> unfinished;  // Its launches that the host has not waited for.
};

}  // namespace sim
