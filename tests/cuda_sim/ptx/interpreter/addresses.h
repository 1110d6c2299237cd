// Checks the addresses of a warp's access, and finds them in the host's memory.
//
// Most of a kernel's time goes here, so each check is made for the whole warp at once.
#pragma once

#include "warp.h"

// Where each lane's access goes. A lane that takes no part has the place of one that does, so
// that a load needs no branch.
struct Places {
  Register pointers;
  bool is_uniform;  // Whether all are the same.

  template <class Element>
  Element* of(int lane) const {
    return reinterpret_cast<Element*>(pointers[lane]);
  }
};

inline void check_alignment(Word address, int size) {
  if (address & (size - 1)) fail("misaligned access of %d bytes at %#lx", size, address);
}

// Makes pointers of offsets into `memory`.
inline void rebase(Register& offsets, std::span<uint8_t> memory, int size, const char* name) {
  int64_t last = int64_t(memory.size()) - size;
  Word outside = 0;  // Its sign bit is set by an offset that is negative or past the last.
  for (Word offset : offsets.values) outside |= offset | (last - offset);
  if (outside >> 63) {
    fail("access of %d bytes at %ld is outside the %zu bytes of %s memory", size,
         *std::ranges::max_element(offsets.values), memory.size(), name);
  }
  for (Word& offset : offsets.values) offset += reinterpret_cast<Word>(memory.data());
}

inline void touch_global(GlobalMemory& global, const Places& places, int size, Access access) {
  const Register& addresses = places.pointers;
  if (places.is_uniform) return global.touch(addresses[0], size, access);
  Word gaps = 0;
  for (int lane = 0; lane < LANES; lane++) gaps |= addresses[lane] - addresses[0] - lane * size;
  if (!gaps && global.touch_if_known(addresses[0], LANES * size, access)) return;
  global.touch_each(addresses.values, size, access);
}

// For `lanes`, of which there is at least one, to access `size` bytes each.
[[gnu::noinline]] inline Places locate(Warp& warp, const Instruction& instruction, int operand,
                                       Mask lanes, int size, Access access) {
  const Register& base = warp.read(instruction, operand);
  Memories& memories = *warp.memories;
  Space space = instruction.space;
  Word offset = instruction.offset;
  Word width = space == GLOBAL ? ~Word(0) : 0xFFFFFFFF;

  Places places;
  Register& addresses = places.pointers;
  Word first = (base[std::countr_zero(lanes)] + offset) & width;
  Word differences = 0;
  for (Word lane = 0; lane < LANES; lane++) {
    Word takes_part = -(Word(lanes) >> lane & 1);
    Word difference = (((base[lane] + offset) & width) ^ first) & takes_part;
    addresses[lane] = first ^ difference;
    differences |= difference;
  }
  places.is_uniform = differences == 0 && space != LOCAL;
  if ((first | differences) & (size - 1)) {
    for (Word address : addresses.values) check_alignment(address, size);
  }

  if (space == SHARED) {
    rebase(addresses, memories.shared, size, "shared");
  } else if (space == PARAMETER) {
    rebase(addresses, memories.parameters, size, "parameter");
  } else if (space == LOCAL) {
    size_t frame = warp.local.size() / LANES;
    rebase(addresses, {warp.local.data(), frame}, size, "local");
    for (int lane = 0; lane < LANES; lane++) addresses[lane] += lane * frame;
  } else if (access == READ && first - memories.variables_address < memories.variables.size()) {
    for (Word& address : addresses.values) address -= memories.variables_address;
    rebase(addresses, memories.variables, size, "the module's");
  } else {
    // Kernels stream through memory in strides that the host's prefetcher does not follow.
    for (int lane = 0; lane < LANES; lane += 2) __builtin_prefetch(places.of<uint8_t>(lane) + 2048);
    touch_global(memories.global, places, size, access);
    memories.global.total_bytes[access] += std::popcount(lanes) * size;
  }
  return places;
}
