// Device memory, which is host memory that is reserved at once and paid for when it is touched.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <vector>

#include "sim.h"

namespace sim {

// Each device has this much address space. No address is handed out twice until it is used up, so
// that a pointer to memory that went back to the driver stays invalid.
constexpr size_t ADDRESS_SPACE = size_t(8) << 40;
constexpr size_t GRANULARITY = 2 << 20;

// New memory holds NaNs, so that a read of what nothing wrote spoils the result. Filling more than
// this would make the host pay for memory that a test may never touch.
constexpr size_t POISONED_UP_TO = 32 << 20;

// A dry run leaves out larger copies. Small ones carry sizes and addresses that host code needs.
constexpr size_t DRY_COPY_LIMIT = 256 << 10;

static Address space_start = 0;
static size_t space_used[MAX_DEVICES];
static size_t bytes_in_use[MAX_DEVICES];
static std::map<Address, Address> mapped;  // The start and end of each allocation.
static std::vector<std::pair<Address, size_t>> freed_reservations;  // The oldest is first.

// What `cuMemCreate` makes, for torch's expandable segments.
struct PhysicalMemory {
  int device;
  size_t size;
};

static size_t rounded_up(size_t size) { return (size + GRANULARITY - 1) / GRANULARITY * GRANULARITY; }

static int device_of(Address address) {
  bool inside = space_start && address >= space_start &&
                address < space_start + MAX_DEVICES * ADDRESS_SPACE;
  return inside ? (address - space_start) / ADDRESS_SPACE : -1;
}

// Returns 0 if the device's address space is used up.
static Address reserve(size_t size) {
  if (!space_start) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(nullptr, MAX_DEVICES * ADDRESS_SPACE + GRANULARITY, PROT_NONE, flags, -1, 0);
    if (start == MAP_FAILED) return 0;
    space_start = rounded_up(Address(start));
  }
  size_t &used = space_used[current_device];
  if (used + size > ADDRESS_SPACE) return 0;
  used += size;
  touch_context();
  return space_start + current_device * ADDRESS_SPACE + used - size;
}

// Returns 0 if the device has no freed reservation of this size.
static Address reserve_again(size_t size) {
  auto found = std::find_if(freed_reservations.begin(), freed_reservations.end(), [&](auto &each) {
    return each.second == size && device_of(each.first) == current_device;
  });
  if (found == freed_reservations.end()) return 0;
  Address start = found->first;
  freed_reservations.erase(found);
  return start;
}

static bool has_room(int device, size_t size) {
  return bytes_in_use[device] + size <= device_bytes();
}

static void map_range(Address start, size_t size) {
  mapped[start] = start + size;
  mprotect((void *)start, size, PROT_READ | PROT_WRITE);
  if (size <= POISONED_UP_TO && !dry_run()) memset((void *)start, 0xFF, size);
}

static void unmap_range(Address start, Address end) {
  mapped.erase(mapped.lower_bound(start), mapped.lower_bound(end));
  madvise((void *)start, end - start, MADV_DONTNEED);
  mprotect((void *)start, end - start, PROT_NONE);
  forget_accesses(start, end);
}

bool is_device_memory(Address start, Address end) {
  Locked locked;
  auto range = mapped.upper_bound(start);
  if (range == mapped.begin()) return false;
  // An expandable segment is many ranges, one right after another.
  for (--range; range != mapped.end() && range->first <= start && start < range->second; ++range) {
    if (end <= range->second) return true;
    start = range->second;
  }
  return false;
}

cudaError_t out_of_memory() {
  return cudaError_t(refuse(cudaErrorMemoryAllocation, "out of memory"));
}

cudaError_t invalid_address(const char *call) {
  std::string message = std::string(call) + " was given an address that is not the device's";
  fault(message);
  return cudaError_t(refuse(cudaErrorInvalidValue, message));
}

static bool carries_values(size_t size) { return !dry_run() || size <= DRY_COPY_LIMIT; }

// Enters one end of a copy, which may be on the device, pinned or pageable.
static void access_by_copy(const Operation &copy, Address start, size_t size, bool writes) {
  if (device_of(start) >= 0 || is_pinned(start)) access(copy, start, start + size, writes);
  if (is_pinned(start)) guard_pinned(copy, start, start + size, writes);
}

static cudaError_t copy(void *target, const void *source, size_t size, cudaMemcpyKind kind,
                        void *stream, bool blocks) {
  if (!size) return cudaSuccess;
  Locked locked;
  Address from = Address(source);
  Address to = Address(target);
  bool from_device = is_device_memory(from, from + size);
  bool to_device = is_device_memory(to, to + size);
  bool says_from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  bool says_to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  if ((says_from_device && !from_device) || (says_to_device && !to_device))
    return invalid_address("a copy");
  if (to_device && !from_device) counts[H2D]++;
  if (from_device && !to_device) counts[D2H]++;

  if (in_operator) {
    // The operator's kernels have computed nothing, so its host code is told of no error flag.
    static const std::vector<char> zeros(64);
    if (!to_device) copy_past_guards(target, zeros.data(), std::min(size, zeros.size()));
    return cudaSuccess;
  }
  if (carries_values(size)) copy_past_guards(target, source, size);
  const char *name = !from_device ? "an upload" : to_device ? "a copy" : "a download";
  Operation operation = issue(stream, name);
  access_by_copy(operation, from, size, false);
  access_by_copy(operation, to, size, true);
  // The driver cannot write pageable memory behind the host's back.
  if (blocks || (!to_device && !is_pinned(to))) host_waits_for(operation);
  return cudaSuccess;
}

}  // namespace sim

using namespace sim;

extern "C" {

bool sim_is_device_memory(Address start, Address end) { return is_device_memory(start, end); }

cudaError_t cudaMalloc(void **pointer, size_t size) {
  Locked locked;
  size = rounded_up(size);
  Address start = has_room(current_device, size) ? reserve(size) : 0;
  if (!start) return out_of_memory();
  counts[MALLOC]++;
  bytes_in_use[current_device] += size;
  map_range(start, size);
  *pointer = (void *)start;
  return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
  if (!pointer) return cudaSuccess;
  Locked locked;
  auto range = mapped.find(Address(pointer));
  if (range == mapped.end()) return invalid_address("cudaFree");
  counts[FREE]++;
  host_waits_for_device();
  bytes_in_use[device_of(range->first)] -= range->second - range->first;
  unmap_range(range->first, range->second);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *total = device_bytes();
  *free = *total - bytes_in_use[current_device];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  int device = device_of(Address(pointer));
  memset(attributes, 0, sizeof *attributes);
  attributes->type = device >= 0                    ? cudaMemoryTypeDevice
                     : is_pinned(Address(pointer)) ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered;
  attributes->device = std::max(device, 0);
  attributes->devicePointer = attributes->hostPointer = const_cast<void *>(pointer);
  return cudaSuccess;
}

// Triton asks this of each tensor, to refuse those on the host.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    fault("the simulator does not know pointer attribute " + std::to_string(attribute));
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (device_of(pointer) < 0 && !is_pinned(pointer)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr *>(value) = pointer;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  cudaError_t result = copy(target, source, size, kind, stream, false);
  show_python_stack();
  return result;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind kind) {
  return copy(target, source, size, kind, nullptr, true);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  Address start = Address(target);
  if (size && !is_device_memory(start, start + size)) return invalid_address("a memset");
  if (in_operator) return cudaSuccess;
  if (carries_values(size)) memset(target, value, size);
  access(issue(stream, "a memset"), start, start + size, true);
  return cudaSuccess;
}

// Virtual memory, for torch's expandable segments. Values do not outlive a mapping.

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  Locked locked;
  *pointer = reserve(rounded_up(size));
  if (!*pointer) *pointer = reserve_again(rounded_up(size));
  return *pointer ? CUDA_SUCCESS : CUresult(out_of_memory());
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  Locked locked;
  freed_reservations.emplace_back(start, rounded_up(size));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long) {
  Locked locked;
  int device = properties->location.id;
  if (!has_room(device, size)) return CUresult(out_of_memory());
  counts[MALLOC]++;
  bytes_in_use[device] += size;
  *handle = Address(new PhysicalMemory{device, size});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Locked locked;
  auto *memory = reinterpret_cast<PhysicalMemory *>(handle);
  counts[FREE]++;
  bytes_in_use[memory->device] -= memory->size;
  delete memory;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  Locked locked;
  map_range(start, size);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *, size_t) {
  if (!is_device_memory(start, start + size)) return CUresult(invalid_address("cuMemSetAccess"));
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  Locked locked;
  unmap_range(start, start + size);
  return CUDA_SUCCESS;
}
}
