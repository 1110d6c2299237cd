// Pinned host memory, and the host's part in the race check.
//
// A copy to or from pinned memory goes on while the host does. Until the host has waited for it,
// its pages are protected, so that any code which touches them too early is caught: an operator,
// numpy or `tolist`. The handler reports the race, lifts the protection, and lets the access go on.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "sim.h"

namespace sim {

// A copy that the host does not know to have finished.
struct Guard {
  Operation copy;
  Address start;
  Address end;
  bool writes;
};

static std::map<Address, Address> pinned_blocks;  // The start and end of each.
static std::vector<Guard> guards;
static struct sigaction other_handler;

static const Address PAGE = sysconf(_SC_PAGESIZE);

static Address page_start(Address address) { return address / PAGE * PAGE; }
static Address page_end(Address address) { return page_start(address + PAGE - 1); }

static bool shares_pages(const Guard &guard, Address start, Address end) {
  return page_start(guard.start) < page_end(end) && page_start(start) < page_end(guard.end);
}

static void protect(Address start, Address end, int protection) {
  mprotect((void *)page_start(start), page_end(end) - page_start(start), protection);
}

// Gives the pages of a range the protection that the guards on them call for.
static void apply_guards(Address start, Address end) {
  protect(start, end, PROT_READ | PROT_WRITE);
  for (bool writes : {false, true})
    for (const Guard &guard : guards)
      if (guard.writes == writes && shares_pages(guard, start, end))
        protect(std::max(guard.start, page_start(start)), std::min(guard.end, page_end(end)),
                writes ? PROT_NONE : PROT_READ);
}

template <typename Test>
std::vector<Guard> remove_guards(Test test) {
  auto first = std::stable_partition(guards.begin(), guards.end(), std::not_fn(test));
  std::vector<Guard> removed(first, guards.end());
  guards.erase(first, guards.end());
  for (const Guard &guard : removed) apply_guards(guard.start, guard.end);
  return removed;
}

static void on_protected_access(int, siginfo_t *signal, void *) {
  Locked locked;
  Address address = Address(signal->si_addr);
  if (!is_pinned(address)) {  // A real crash. The access is tried again, and ends the usual way.
    sigaction(SIGSEGV, &other_handler, nullptr);
    return;
  }
  // A download forbids any access. If there is none on the page, the access was a write.
  for (bool writes : {true, false}) {
    std::vector<Guard> removed = remove_guards([&](const Guard &guard) {
      return guard.writes == writes && shares_pages(guard, address, address + 1);
    });
    for (const Guard &guard : removed) {
      if (guard.start <= address && address < guard.end) {
        fault(std::string("race: the host ") + (writes ? "touches" : "writes") + " memory that " +
              describe(guard.copy) + (writes ? " may still be writing" : " may still be reading"));
        break;
      }
    }
    if (!removed.empty()) return;
  }
}

// Python's `faulthandler` may have taken the signal since the last time.
static void take_signal() {
  struct sigaction ours = {}, current;
  ours.sa_sigaction = on_protected_access;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, &current);
  if (current.sa_sigaction != on_protected_access) other_handler = current;
}

bool is_pinned(Address address) {
  Locked locked;
  auto next = pinned_blocks.upper_bound(address);
  return next != pinned_blocks.begin() && address < std::prev(next)->second;
}

void guard_pinned(const Operation &copy, Address start, Address end, bool writes) {
  if (dry_run()) return;
  take_signal();
  // Without this, a buffer that is uploaded in every step would pile up guards.
  std::erase_if(guards, [&](const Guard &old) {
    bool same = old.start == start && old.end == end && old.writes == writes;
    return same && old.copy.stream == copy.stream;
  });
  guards.push_back({copy, start, end, writes});
  apply_guards(start, end);
}

void release_finished_guards() {
  remove_guards([](const Guard &guard) { return host_knows_finished(guard.copy); });
}

// The device's own accesses are judged by their clocks.
void copy_past_guards(void *target, const void *source, size_t size) {
  std::vector<Address> opened;
  for (Address start : {Address(target), Address(source)})
    if (is_pinned(start)) opened.push_back(start);
  for (Address start : opened) protect(start, start + size, PROT_READ | PROT_WRITE);
  memmove(target, source, size);
  for (Address start : opened) apply_guards(start, start + size);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) {
  Locked locked;
  size = page_end(std::max<size_t>(size, 1));
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return out_of_memory();
  counts[HOST_ALLOC]++;
  pinned_blocks[Address(*pointer)] = Address(*pointer) + size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
  Locked locked;
  auto block = pinned_blocks.find(Address(pointer));
  if (block == pinned_blocks.end()) return invalid_address("cudaFreeHost");
  host_waits_for_device();
  forget_accesses(block->first, block->second);
  munmap(pointer, block->second - block->first);
  pinned_blocks.erase(block);
  return cudaSuccess;
}
}
