// NVML, as far as torch uses it: to count devices, and before it maps an expandable segment.
// A function that is missing here cannot be looked up, which torch reports as an error.
#include "sim.h"

constexpr int NVML_NOT_SUPPORTED = 3;

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = sim::devices_installed();
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *, void **device) {
  *device = &sim::current_device;
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }

// torch sets the answer to "no fabric" before it asks.
int nvmlDeviceGetGpuFabricInfoV() { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) { return *count = 0; }

int nvmlDeviceGetNvLinkRemoteDeviceType() { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NVML_NOT_SUPPORTED; }
}
