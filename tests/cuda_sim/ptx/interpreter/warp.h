// The state of a warp. A handler executes one instruction for all of a warp's 32 lanes.
#pragma once

#include <span>
#include <vector>

#include "global_memory.h"
#include "instruction.h"

constexpr int LANES = 32;

using Mask = uint32_t;  // A set of lanes.
constexpr Mask ALL_LANES = ~Mask(0);

inline bool has_lane(Mask mask, int lane) { return mask >> lane & 1; }

template <class T>
struct alignas(64) PerLane {
  T values[LANES];

  T& operator[](int lane) { return values[lane]; }
  const T& operator[](int lane) const { return values[lane]; }
};

using Register = PerLane<Word>;

inline void broadcast(Register& target, Word value) { std::fill_n(target.values, LANES, value); }

// Registers and memory start as this byte. It is a NaN in every floating-point format, so that
// reading what was never written shows in the results.
constexpr uint8_t POISON = 0xFF;

// What the warps of a block can address. Local memory is each warp's own.
struct Memories {
  GlobalMemory global;
  std::vector<uint8_t> shared;
  std::vector<uint8_t> parameters;
  std::span<uint8_t> variables;  // The module's tables and strings, which are read-only.
  Word variables_address;        // Where kernels see them in global memory.
};

// Lanes that are at the same instruction.
struct Path {
  int32_t next;
  Mask lanes;
};

// One lane's cp.async, which has read its source and reaches shared memory only when waited for.
struct PendingCopy {
  int64_t group;
  uint8_t* target;
  int size;
  uint8_t bytes[16];
};

struct Warp {
  Register* registers;
  Memories* memories;
  std::vector<uint8_t> local;  // The frames of the 32 lanes, one after another.
  std::vector<PendingCopy> copies;
  int64_t committed_groups;

  Path running;
  std::vector<Path> parked;  // Lanes that branched elsewhere.
  Mask active;               // The running lanes whose guard holds for this instruction.
  bool is_at_barrier;

  const Register& read(const Instruction& instruction, int operand) const {
    return registers[instruction.operands[operand]];
  }

  // Sets the active lanes only, so handlers may compute all 32 and let the compiler vectorise.
  [[gnu::noinline]] void write(const Instruction& instruction, int operand, const Register& value) {
    Word* __restrict target = registers[instruction.operands[operand]].values;
    Word chosen = active;
    if (active == ALL_LANES) {
      for (int lane = 0; lane < LANES; lane++) target[lane] = value[lane];
      return;
    }
    for (Word lane = 0; lane < LANES; lane++) {
      Word take = -(chosen >> lane & 1);
      target[lane] = (value[lane] & take) | (target[lane] & ~take);
    }
  }
};

inline Mask lanes_where(const Register& predicate) {
  Word mask = 0;
  for (Word lane = 0; lane < LANES; lane++) mask |= (predicate[lane] & 1) << lane;
  return mask;
}
