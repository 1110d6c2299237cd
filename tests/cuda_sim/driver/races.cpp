// The race check: who last wrote each byte, and who has read it since.
//
// Memory that torch's allocator hands out again has the same addresses, so a reuse that comes too
// early shows as a write that is not ordered after the last read.
#include <map>
#include <set>

#include "sim.h"

namespace sim {

// Bytes with one history. The map's key is where they start.
struct History {
  Address end;
  Operation write;               // Its number is 0 if there has been none.
  std::vector<Operation> reads;  // The last on each stream.
};

using Histories = std::map<Address, History>;
static Histories histories;

// Makes `address` the border of two ranges, and returns the first range that lies from there on.
static Histories::iterator split_at(Address address) {
  auto next = histories.lower_bound(address);
  if (next == histories.begin()) return next;
  History &before = std::prev(next)->second;
  if (before.end <= address) return next;
  History rest = before;
  before.end = address;
  return histories.emplace_hint(next, address, std::move(rest));
}

static void check(const Operation &earlier, bool wrote, const Operation &now, bool writes) {
  if (!earlier.number || ordered_before(earlier, now)) return;
  static Operation last_reported;  // One report serves all the bytes of an operation.
  if (last_reported.stream == now.stream && last_reported.number == now.number) return;
  last_reported = now;
  fault("race: " + describe(now) + (writes ? " writes" : " reads") + " memory that " +
        describe(earlier) + (wrote ? " may still be writing" : " may still be reading"));
}

static void note_read(History &history, const Operation &operation) {
  for (Operation &read : history.reads) {
    if (read.stream == operation.stream) {
      read = operation;
      return;
    }
  }
  history.reads.push_back(operation);
}

static void read(const Operation &operation, Address start, Address end) {
  split_at(end);
  auto range = split_at(start);
  while (start < end) {
    if (range == histories.end() || range->first > start) {  // Bytes that were never touched.
      Address gap_end = range == histories.end() ? end : std::min(end, range->first);
      range = histories.emplace_hint(range, start, History{gap_end});
    }
    check(range->second.write, true, operation, false);
    note_read(range->second, operation);
    start = range->second.end;
    ++range;
  }
}

static void write(const Operation &operation, Address start, Address end) {
  auto last = split_at(end);
  auto first = split_at(start);
  for (auto range = first; range != last; ++range) {
    for (const Operation &earlier : range->second.reads) check(earlier, false, operation, true);
    check(range->second.write, true, operation, true);
  }
  histories.erase(first, last);
  histories.emplace_hint(last, start, History{end, operation});
}

void access(const Operation &operation, Address start, Address end, bool writes) {
  if (start == end || dry_run()) return;
  Locked locked;
  writes ? write(operation, start, end) : read(operation, start, end);
}

void forget_accesses(Address start, Address end) {
  Locked locked;
  auto last = split_at(end);
  histories.erase(split_at(start), last);
}

}  // namespace sim

using namespace sim;

// Enters a kernel that `fakegpu` has run. `ranges` holds the start and end of each range of bytes
// that it read, and then of each that it wrote.
extern "C" void sim_enter_kernel(void *stream, const char *name, const Address *ranges,
                                 size_t reads, size_t writes, int64_t bytes_moved) {
  {
    Locked locked;
    static std::set<std::string> names;  // Operations outlive the caller's string.
    Operation operation = issue(stream, names.emplace(name).first->c_str());
    for (size_t i = 0; i < reads + writes; i++)
      access(operation, ranges[2 * i], ranges[2 * i + 1], i >= reads);
    counts[TRAFFIC] += bytes_moved;
  }
  show_python_stack();
}
