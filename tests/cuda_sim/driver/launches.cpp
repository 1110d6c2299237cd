// Kernel launches.
//
// The kernels inside torch and cuBLAS are machine code, which the simulator cannot run. They are
// only counted, and `fakegpu.operators` computes their operator's values. One that is launched
// outside an operator would leave its output unwritten, so it is a fault. Kernels that are loaded
// at run time, as Triton's are, go to `fakegpu.kernels`, which executes their PTX.
#include <elf.h>

#include <fstream>
#include <iterator>
#include <unordered_map>

#include "sim.h"

namespace sim {

struct Module {
  std::string cubin;  // Empty if an operator compiled it for itself, as torch's "jiterator" does.
};

struct Function {
  const Module *module;
  int shared_bytes_allowed = 48 << 10;
};

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void *stream;
};

static std::unordered_map<const void *, const char *> kernel_names;
static thread_local std::vector<Configuration> configurations;

int launch_library_kernel(const char *name) {
  counts[ATEN]++;
  if (in_operator || dry_run()) return cudaSuccess;
  std::string message = std::string("the simulator does not know the operator that launched ") + name;
  fault(message);
  show_python_stack();
  return refuse(cudaErrorNotSupported, message);
}

static bool fits(dim3 grid, dim3 block) {
  uint64_t threads = uint64_t(block.x) * block.y * block.z;
  return grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 &&
         threads && threads <= 1024;
}

static cudaError_t launch_torch_kernel(const void *kernel, dim3 grid, dim3 block, void *stream) {
  if (!fits(grid, block))
    return cudaError_t(refuse(cudaErrorInvalidConfiguration, "invalid configuration argument"));
  const char *name = "a kernel";
  {
    Locked locked;
    if (auto found = kernel_names.find(kernel); found != kernel_names.end()) name = found->second;
  }
  // `torch.cuda._sleep` touches no memory. A dry run has no operators to enter on the streams.
  if (strstr(name, "spin_kernel") || dry_run()) {
    counts[ATEN]++;
    issue(stream, name);
    return cudaSuccess;
  }
  return cudaError_t(launch_library_kernel(name));
}

// An ELF file ends with its table of sections or of segments.
static size_t elf_size(const void *image) {
  const auto &header = *static_cast<const Elf64_Ehdr *>(image);
  return std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                  header.e_phoff + header.e_phnum * header.e_phentsize);
}

}  // namespace sim

using namespace sim;

extern "C" {

void sim_set_in_operator(bool value) { in_operator = value; }

// For an operator whose host code is not run, because it reads back what a kernel has computed.
void sim_wait_for_stream(cudaStream_t stream) { cudaStreamSynchronize(stream); }

// What nvcc's generated code calls, as torch is loaded and for each `<<<...>>>`.

void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **, const void *kernel, char *, const char *name) {
  Locked locked;
  kernel_names[kernel] = name;
}

void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  const Configuration &last = configurations.back();
  *grid = last.grid;
  *block = last.block;
  *shared_bytes = last.shared_bytes;
  *stream = last.stream;
  configurations.pop_back();
  return 0;
}

int __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return 0;
}

int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **, size_t, void *stream) {
  return launch_torch_kernel(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **, size_t,
                             cudaStream_t stream) {
  return launch_torch_kernel(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **) {
  return launch_torch_kernel(kernel, config->gridDim, config->blockDim, config->stream);
}

// torch's host code sizes its grids by these. The kernels do not run, so any sane answer serves.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Kernels that are loaded at run time

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  auto *loaded = new Module;
  if (!in_operator && !memcmp(image, ELFMAG, SELFMAG))
    loaded->cubin.assign(static_cast<const char *>(image), elf_size(image));
  *module = reinterpret_cast<CUmodule>(loaded);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUresult(refuse(CUDA_ERROR_FILE_NOT_FOUND, "file not found"));
  std::string cubin(std::istreambuf_iterator<char>(file), {});
  *module = reinterpret_cast<CUmodule>(new Module{cubin});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Module *>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  const Module *owner = reinterpret_cast<Module *>(module);
  *function = reinterpret_cast<CUfunction>(new Function{owner});
  if (owner->cubin.empty()) return CUDA_SUCCESS;
  return CUresult(sim_load_kernel(*function, name, owner->cubin.data(), owner->cubin.size()));
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = 1024;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:  // Triton's shared memory is all dynamic.
      *value = 0;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      *value = sim_kernel_resource(function, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS);
      return CUDA_SUCCESS;
    default:
      fault("the simulator does not know function attribute " + std::to_string(attribute));
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    fault("the simulator does not know function attribute " + std::to_string(attribute));
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  reinterpret_cast<Function *>(function)->shared_bytes_allowed = value;
  return CUDA_SUCCESS;
}

// This is a hint, on a GPU too.
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned shared_bytes, CUstream stream, void **params, void **) {
  const Function &function = *reinterpret_cast<Function *>(handle);
  if (!fits({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}) ||
      int(shared_bytes) > function.shared_bytes_allowed)
    return CUresult(refuse(CUDA_ERROR_INVALID_VALUE, "invalid argument"));
  if (function.module->cubin.empty()) return CUresult(launch_library_kernel("a compiled kernel"));
  counts[TRITON]++;
  if (dry_run()) {
    issue(stream, "a Triton kernel");
    return CUDA_SUCCESS;
  }
  const unsigned sizes[] = {grid_x, grid_y, grid_z, block_x * block_y * block_z, shared_bytes};
  return CUresult(sim_run_kernel(handle, params, sizes, stream));
}

// CUTLASS describes its matrices to TMA before it launches a grouped matmul. That kernel never runs,
// so the description stays empty. A Triton kernel would use it.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType, cuuint32_t, void *,
                                const cuuint64_t *, const cuuint64_t *, const cuuint32_t *,
                                const cuuint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (!in_operator && !dry_run()) {
    fault("the simulator does not know TMA, outside torch's own operators");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  *map = {};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **params,
                          void **extra) {
  if (c->numAttrs) {
    fault("the simulator does not know clusters, or any other attribute of a launch");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
                        c->blockDimY, c->blockDimZ, c->sharedMemBytes, c->hStream, params, extra);
}
}
