// Carries bytes between the ranks of a communicator, over Unix sockets in the run's folder.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "sim.h"

namespace sim {

using Bytes = std::string;

// A message on its way out or in. It starts with its length.
struct Transfer {
  int socket;
  bool sends;
  Bytes frame = Bytes(sizeof(uint64_t), 0);
  size_t done = 0;

  static Transfer send(int socket, const Bytes &message) {
    uint64_t size = message.size();
    return {socket, true, Bytes((const char *)&size, sizeof size) + message};
  }
  static Transfer receive(int socket) { return {socket, false}; }

  Bytes message() const { return frame.substr(sizeof(uint64_t)); }
  bool finished() const { return done == frame.size(); }

  // Moves what can be moved without blocking. Returns false if the peer has gone.
  bool advance() {
    char *rest = frame.data() + done;
    size_t left = frame.size() - done;
    ssize_t moved = sends ? ::send(socket, rest, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                          : recv(socket, rest, left, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
    done += moved;
    if (!sends && done == sizeof(uint64_t)) frame.resize(done + *(uint64_t *)frame.data());
    return true;
  }
};

// Carries out all transfers side by side, in order for each socket and direction, as a group of
// NCCL's does. Returns false if a peer has gone, or the sockets were shut down.
inline bool carry_out(std::deque<Transfer> &transfers) {
  while (true) {
    std::vector<Transfer *> heads;
    std::vector<pollfd> waits;
    for (Transfer &transfer : transfers) {
      auto is_ahead = [&](const Transfer *head) {
        return head->socket == transfer.socket && head->sends == transfer.sends;
      };
      if (transfer.finished() || std::any_of(heads.begin(), heads.end(), is_ahead)) continue;
      heads.push_back(&transfer);
      waits.push_back({transfer.socket, short(transfer.sends ? POLLOUT : POLLIN), 0});
    }
    if (heads.empty()) return true;
    ::poll(waits.data(), waits.size(), -1);
    for (size_t i = 0; i < heads.size(); i++)
      if (waits[i].revents && !heads[i]->advance()) return false;
  }
}

// Connects to every other rank that calls this with the same `name`. Returns a socket for each
// rank, with -1 for this one, or nothing if the others have not come in ten minutes.
inline std::vector<int> connect_ranks(const std::string &name, int rank, int size) {
  constexpr int PATIENCE_MS = 600'000;
  constexpr int RETRY_MS = 5;
  auto address_of = [&](int owner) {
    sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%zx-%d", getenv("FAKE_FOLDER"),
             std::hash<std::string>()(name), owner);
    return address;
  };
  auto new_socket = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };

  std::vector<int> sockets(size, -1);
  sockaddr_un own = address_of(rank);
  int listener = new_socket();
  if (bind(listener, (sockaddr *)&own, sizeof own) || listen(listener, size)) return {};

  // Each rank calls the lower ones, and says who it is.
  for (int peer = 0; peer < rank; peer++) {
    sockaddr_un address = address_of(peer);
    sockets[peer] = new_socket();
    for (int waited = 0; connect(sockets[peer], (sockaddr *)&address, sizeof address);) {
      if ((waited += RETRY_MS) > PATIENCE_MS) return {};
      usleep(RETRY_MS * 1000);
    }
    ::send(sockets[peer], &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int missing = size - 1 - rank; missing;) {
    pollfd wait = {listener, POLLIN, 0};
    int ready = ::poll(&wait, 1, PATIENCE_MS);
    if (ready == 0) return {};
    if (ready < 0) continue;  // A signal.
    int connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer;
    if (recv(connection, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) return {};
    sockets[peer] = connection;
    missing--;
  }
  close(listener);
  unlink(own.sun_path);
  return sockets;
}

}  // namespace sim
