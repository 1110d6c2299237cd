// The devices: how many there are, which is current, and what an H100 SXM says of itself.
#include <dlfcn.h>

#include <algorithm>
#include <map>

#include "sim.h"

namespace sim {

constexpr int CUDA_13 = 13000;
constexpr size_t DEFAULT_MIB = 80 << 10;

static bool has_context[MAX_DEVICES];

static const std::map<int, int> ATTRIBUTES = {
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxBlockDimX, 1024},
    {cudaDevAttrMaxBlockDimY, 1024},
    {cudaDevAttrMaxBlockDimZ, 64},
    {cudaDevAttrMaxGridDimX, 2147483647},
    {cudaDevAttrMaxGridDimY, 65535},
    {cudaDevAttrMaxGridDimZ, 65535},
    {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrL2CacheSize, 50 << 20},
    {cudaDevAttrMultiProcessorCount, 132},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
    {cudaDevAttrComputeCapabilityMajor, 9},
    {cudaDevAttrComputeCapabilityMinor, 0},
    {cudaDevAttrComputeMode, cudaComputeModeDefault},
    {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
    // The simulator has none of these.
    {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0},
    {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 0},
    {CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0},
};

int devices_installed() {
  const char *count = getenv("FAKE_GPUS");
  return count ? std::min(atoi(count), MAX_DEVICES) : 1;
}

static int device_count() {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return devices_installed();
  int listed = *visible ? 1 + std::count(visible, visible + strlen(visible), ',') : 0;
  return std::min(listed, devices_installed());
}

size_t device_bytes() {
  const char *mib = getenv("FAKE_MIB");
  return (mib ? strtoull(mib, nullptr, 10) : DEFAULT_MIB) << 20;
}

bool dry_run() {
  static const bool dry = getenv("FAKE_DRY") && *getenv("FAKE_DRY");
  return dry;
}

void touch_context() { has_context[current_device] = true; }

static int attribute_of(int *value, int attribute) {
  auto found = ATTRIBUTES.find(attribute);
  if (found == ATTRIBUTES.end()) {
    std::string message = "the simulator does not know attribute " + std::to_string(attribute);
    fault(message);
    return refuse(cudaErrorInvalidValue, message);
  }
  *value = found->second;
  return cudaSuccess;
}

template <typename Result, typename T, typename Value>
Result answer(T *target, Value value) {
  *target = value;
  return Result(0);
}

}  // namespace sim

using namespace sim;

extern "C" {

// The runtime API

cudaError_t cudaGetDeviceCount(int *count) {
  *count = device_count();
  return *count ? cudaSuccess : cudaError_t(refuse(cudaErrorNoDevice, "no CUDA-capable device"));
}

cudaError_t cudaGetDevice(int *device) { return answer<cudaError_t>(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count())
    return cudaError_t(refuse(cudaErrorInvalidDevice, "invalid device ordinal"));
  current_device = device;
  touch_context();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return answer<cudaError_t>(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer<cudaError_t>(version, CUDA_13); }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  return cudaError_t(attribute_of(value, attribute));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  cudaDeviceProp &p = *properties;
  memset(&p, 0, sizeof p);
  strcpy(p.name, "NVIDIA H100 FAKE");
  p.totalGlobalMem = device_bytes();
  p.uuid.bytes[0] = p.pciBusID = device + 1;
  p.unifiedAddressing = 1;
  p.major = ATTRIBUTES.at(cudaDevAttrComputeCapabilityMajor);
  p.multiProcessorCount = ATTRIBUTES.at(cudaDevAttrMultiProcessorCount);
  p.warpSize = ATTRIBUTES.at(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = ATTRIBUTES.at(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = ATTRIBUTES.at(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = ATTRIBUTES.at(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.sharedMemPerBlock = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.regsPerBlock = ATTRIBUTES.at(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = ATTRIBUTES.at(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.l2CacheSize = ATTRIBUTES.at(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = ATTRIBUTES.at(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = ATTRIBUTES.at(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = ATTRIBUTES.at(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer<cudaError_t>(can, 0); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver API. A device's one context is named by the device's number, plus one.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return answer<CUresult>(version, CUDA_13); }
CUresult cuDeviceGetCount(int *count) { return answer<CUresult>(count, device_count()); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return answer<CUresult>(device, ordinal); }
CUresult cuCtxGetDevice(CUdevice *device) { return answer<CUresult>(device, current_device); }

// NVIDIA's libraries ask for the driver's private interfaces. NVRTC does without, and the rest fail.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuCtxGetCurrent(CUcontext *context) {
  return answer<CUresult>(context, CUcontext(Address(current_device + 1)));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  return CUresult(attribute_of(value, attribute));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}
}
