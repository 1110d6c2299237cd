// The interpreter's entry points, which native.py loads. A launch runs its blocks in order.
#include <cfenv>

#include "accesses.h"
#include "control.h"
#include "conversions.h"
#include "exchanges.h"
#include "floats.h"
#include "integers.h"

// The first registers, in the order of SPECIAL_REGISTERS in registers.py.
enum Special { TID, LANEID, WARPID, NTID, CTAID, NCTAID = CTAID + 3 };

struct Constant {
  int64_t index;  // Of its register.
  Word value;
};

struct Parameter {
  int64_t offset;
  int64_t size;
};

struct Kernel {
  const Instruction* code;
  int64_t register_count;
  const Constant* constants;
  int64_t constant_count;
  const Parameter* parameters;
  int64_t parameter_count;
  uint8_t* variables;
  int64_t variable_bytes;
  Word variables_address;
  int64_t local_bytes;
};

struct Launch {
  const void* const* arguments;
  int64_t grid[3];
  int64_t threads;
  int64_t shared_bytes;
  int64_t max_steps;
  IsMapped is_mapped;
};

// By Access. The bounds stay valid until this thread's next launch.
struct Report {
  const Word* bounds[2];
  int64_t bound_count[2];
  Word total_bytes[2];
  control::Position position;
  Fault fault;
};

namespace {

std::vector<uint8_t> copy_parameters(const Kernel& kernel, const Launch& launch) {
  std::vector<uint8_t> bytes;
  for (int index = 0; index < kernel.parameter_count; index++) {
    auto [offset, size] = kernel.parameters[index];
    bytes.resize(offset + size);
    memcpy(&bytes[offset], launch.arguments[index], size);
  }
  return bytes;
}

// Sets the registers that are the same in every block.
void initialise(Register* registers, int warp, const Kernel& kernel, const Launch& launch) {
  memset(registers, POISON, kernel.register_count * sizeof(Register));
  for (int lane = 0; lane < LANES; lane++) {
    registers[TID][lane] = warp * LANES + lane;
    registers[LANEID][lane] = lane;
  }
  broadcast(registers[WARPID], warp);
  broadcast(registers[NTID], launch.threads);
  for (int axis = 0; axis < 3; axis++) broadcast(registers[NCTAID + axis], launch.grid[axis]);
  for (int index = 0; index < kernel.constant_count; index++) {
    broadcast(registers[kernel.constants[index].index], kernel.constants[index].value);
  }
}

void run_grid(const Kernel& kernel, const Launch& launch, Memories& memories,
              control::Position& position) {
  std::vector<Warp> warps(launch.threads / LANES);
  // Kept between launches: the page faults of fresh megabytes cost more than a small launch.
  thread_local std::vector<Register> registers;
  registers.resize(std::max(registers.size(), warps.size() * kernel.register_count));
  for (size_t index = 0; index < warps.size(); index++) {
    warps[index].registers = &registers[index * kernel.register_count];
    warps[index].memories = &memories;
    initialise(warps[index].registers, index, kernel, launch);
  }

  int32_t* block = position.block;
  for (block[2] = 0; block[2] < launch.grid[2]; block[2]++) {
    for (block[1] = 0; block[1] < launch.grid[1]; block[1]++) {
      for (block[0] = 0; block[0] < launch.grid[0]; block[0]++) {
        memories.shared.assign(launch.shared_bytes, POISON);
        for (Warp& warp : warps) {
          warp.copies.clear();
          warp.local.assign(kernel.local_bytes * LANES, POISON);
          for (int axis = 0; axis < 3; axis++) broadcast(warp.registers[CTAID + axis], block[axis]);
        }
        control::run_block(warps, kernel.code, launch.max_steps, position);
      }
    }
  }
}

// The caller may flush subnormals, as after torch.set_flush_denormal, and the kernel must not.
struct DefaultFloatEnvironment {
  fenv_t saved;

  DefaultFloatEnvironment() {
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { fesetenv(&saved); }
};

}  // namespace

// The handler of that name, or null.
extern "C" [[gnu::visibility("default")]] Handler ptx_handler(const char* name) {
  std::span<const NamedHandler> tables[] = {integers::HANDLERS,    floats::HANDLERS,
                                            conversions::HANDLERS, accesses::HANDLERS,
                                            exchanges::HANDLERS,   control::HANDLERS};
  for (auto table : tables) {
    for (NamedHandler handler : table) {
      if (strcmp(handler.name, name) == 0) return handler.execute;
    }
  }
  return nullptr;
}

// Returns whether the launch ran to its end. If not, the report has the fault and its position.
extern "C" [[gnu::visibility("default")]] bool ptx_launch(const Kernel* kernel,
                                                          const Launch* launch, Report* report) {
  DefaultFloatEnvironment environment;
  Memories memories = {
      .global = GlobalMemory(launch->is_mapped),
      .parameters = copy_parameters(*kernel, *launch),
      .variables = {kernel->variables, size_t(kernel->variable_bytes)},
      .variables_address = kernel->variables_address,
  };
  try {
    run_grid(*kernel, *launch, memories, report->position);
  } catch (const Fault& fault) {
    report->fault = fault;
    return false;
  }
  thread_local std::vector<Word> bounds[2];
  for (Access access : {READ, WRITE}) {
    bounds[access] = memories.global.bounds(access);
    report->bounds[access] = bounds[access].data();
    report->bound_count[access] = bounds[access].size();
    report->total_bytes[access] = memories.global.total_bytes[access];
  }
  return true;
}
