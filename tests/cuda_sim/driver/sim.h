// What the files of the stand-in driver share.
//
// Work is carried out at once, on the calling thread. What a GPU would have run side by side is
// judged from clocks instead: see order.cpp.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

using Address = uintptr_t;

constexpr int MAX_DEVICES = 8;

// One lock guards all state. It is never held while Python is called or a peer is waited for.
inline std::recursive_mutex state_mutex;
struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked() : lock_guard(state_mutex) {}
};

// In the order of `fakegpu.counts()`.
enum Count {
  SYNC, H2D, D2H, MALLOC, HOST_ALLOC, ATEN, TRITON, NCCL, EVENT, FREE, DRAIN, TRAFFIC, COUNTS
};
inline std::atomic<int64_t> counts[COUNTS];

// devices.cpp

inline thread_local int current_device = 0;
int devices_installed();
size_t device_bytes();
bool dry_run();
void touch_context();

// faults.cpp

// Records a fault, which fails the run. Call `show_python_stack` once the lock is let go.
void fault(const std::string &message);
void show_python_stack();
// For calls that a real library would refuse too. The message becomes that of the error code.
int refuse(int code, const std::string &message);
const char *last_refusal();

// order.cpp

// For each stream, by its index, how many of its operations are known to have finished.
using Clock = std::vector<uint64_t>;

// One kernel, copy or collective on a stream.
struct Operation {
  size_t stream = 0;
  uint64_t number = 0;
  const char *name = "";
};

Operation issue(void *stream, const char *name);
bool ordered_before(const Operation &earlier, const Operation &latest_on_its_stream);
bool host_knows_finished(const Operation &operation);
void host_waits_for(const Operation &operation);
void host_waits_for_device();
std::string describe(const Operation &operation);

// races.cpp

void access(const Operation &operation, Address start, Address end, bool writes);
void forget_accesses(Address start, Address end);

// memory.cpp

bool is_device_memory(Address start, Address end);
cudaError_t out_of_memory();
cudaError_t invalid_address(const char *call);

// pinned.cpp

bool is_pinned(Address address);
void guard_pinned(const Operation &copy, Address start, Address end, bool writes);
void release_finished_guards();
void copy_past_guards(void *target, const void *source, size_t size);

// launches.cpp

// True while an ATen operator's CUDA host code runs, whose values come from its CPU kernel.
inline thread_local bool in_operator = false;
int launch_library_kernel(const char *name);

}  // namespace sim

// `fakegpu` sets these.
extern "C" {
[[gnu::used]] inline void (*sim_print_stack)();
[[gnu::used]] inline int (*sim_load_kernel)(void *function, const char *name, const void *cubin,
                                            size_t size);
[[gnu::used]] inline int (*sim_kernel_resource)(void *function, bool registers);
// `sizes` are the grid's three, the threads of a block, and its bytes of shared memory.
[[gnu::used]] inline int (*sim_run_kernel)(void *function, void **params, const unsigned *sizes,
                                           void *stream);
}
