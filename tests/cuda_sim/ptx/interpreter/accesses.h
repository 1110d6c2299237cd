// Loads, stores and atomics. The operands are the results, then the address, then the inputs.
#pragma once

#include <cstring>

#include "formats.h"
#include "integers.h"

namespace accesses {

using Pointers = PerLane<uint8_t*>;

inline void check_alignment(Word address, int size) {
  if (address & (size - 1)) fail("misaligned access of %d bytes at %#lx", size, address);
}

inline uint8_t* within(std::span<uint8_t> memory, Word address, int size, const char* name) {
  if (address >= memory.size() || memory.size() - address < Word(size)) {
    fail("access of %d bytes at %ld is outside the %zu bytes of %s memory", size, address,
         memory.size(), name);
  }
  return memory.data() + address;
}

inline uint8_t* locate_global(Memories& memories, Word address, int size, Access access) {
  Word offset = address - memories.variables_address;
  if (offset < memories.variables.size() && access == READ) {
    return within(memories.variables, offset, size, "the module's");
  }
  memories.global.touch(address, size, access);
  memories.global.total_bytes[access] += size;
  return reinterpret_cast<uint8_t*>(address);
}

// Checks the access of each of these lanes, and gives its place in the host's memory.
[[gnu::noinline]] inline Pointers locate(Warp& warp, const Instruction& instruction, int operand,
                                         Mask lanes, int size, Access access) {
  const Register& base = warp.read(instruction, operand);
  Memories& memories = *warp.memories;
  Space space = instruction.space;
  Word offset = instruction.offset;
  size_t frame = warp.local.size() / LANES;
  Pointers pointers;
  for (; lanes; lanes &= lanes - 1) {
    int lane = std::countr_zero(lanes);
    Word address = base[lane] + offset;
    if (space != GLOBAL) address = uint32_t(address);
    check_alignment(address, size);
    if (space == GLOBAL) {
      pointers[lane] = locate_global(memories, address, size, access);
    } else if (space == SHARED) {
      pointers[lane] = within(memories.shared, address, size, "shared");
    } else if (space == PARAMETER) {
      pointers[lane] = within(memories.parameters, address, size, "parameter");
    } else {
      pointers[lane] = within({warp.local.data() + lane * frame, frame}, address, size, "local");
    }
  }
  return pointers;
}

template <class Element>
void load(Warp& warp, const Instruction& instruction) {
  int count = instruction.count;
  Pointers pointers = locate(warp, instruction, count, warp.active, count * sizeof(Element), READ);
  for (int index = 0; index < count; index++) {
    Register& target = warp.registers[instruction.operands[index]];
    for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
      int lane = std::countr_zero(lanes);
      target[lane] = reinterpret_cast<Element*>(pointers[lane])[index];
    }
  }
}

template <class Element>
void store(Warp& warp, const Instruction& instruction) {
  int count = instruction.count;
  Pointers pointers = locate(warp, instruction, 0, warp.active, count * sizeof(Element), WRITE);
  for (int index = 0; index < count; index++) {
    const Register& values = warp.read(instruction, 1 + index);
    for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
      int lane = std::countr_zero(lanes);
      reinterpret_cast<Element*>(pointers[lane])[index] = values[lane];
    }
  }
}

// Lanes take turns, and each gets the value that it found. `update` has that value as `a`.
template <auto update>
void atomic(Warp& warp, const Instruction& instruction) {
  int count = instruction.count;
  int size = instruction.type.bytes();
  Pointers pointers = locate(warp, instruction, count, warp.active, count * size, WRITE);
  for (int index = 0; index < count; index++) {
    const Register& b = warp.read(instruction, count + 1 + index);
    const Register& c = warp.read(instruction, count + 2);  // Only cas has it.
    Register found = {};
    for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
      int lane = std::countr_zero(lanes);
      uint8_t* place = pointers[lane] + index * size;
      memcpy(&found[lane], place, size);
      Word updated = update(integers::Inputs{instruction.type, found[lane], b[lane], c[lane]});
      memcpy(place, &updated, size);
    }
    warp.write(instruction, index, found);
  }
}

inline Word compare_and_swap(integers::Inputs x) { return (x.a ^ x.b) & x.type.mask() ? x.a : x.c; }

template <bool flushes>
Word add_floats(integers::Inputs x) {
  Type type = x.type;
  if (type.bits == 64) return bits_of(std::bit_cast<double>(x.a) + std::bit_cast<double>(x.b));
  Format format(type);
  auto flushed = [&](Word word) { return flushes ? flush(word, type) : word; };
  Word result = 0;
  for (int shift = 0; shift < type.bits * type.parts; shift += type.bits) {
    double a = format.decode(flushed(x.a >> shift));
    double b = format.decode(flushed(x.b >> shift));
    result |= flushed(format.encode(sum_to_odd(a, b), NEAREST_EVEN, false)) << shift;
  }
  return result;
}

// cp.async target, source, filled: copies `filled` bytes, and zeros up to `count`. The offset is
// the target's, and the source's is in the last operand.
inline void start_copy(Warp& warp, const Instruction& instruction) {
  int size = instruction.count;
  Pointers targets = locate(warp, instruction, 0, warp.active, size, WRITE);
  for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
    int lane = std::countr_zero(lanes);
    Word source = warp.read(instruction, 1)[lane] + warp.read(instruction, 3)[lane];
    uint32_t filled = warp.read(instruction, 2)[lane];
    if (filled > uint32_t(size)) fail("a copy of %d bytes cannot read %u", size, filled);
    PendingCopy copy = {warp.committed_groups, targets[lane], size};
    if (filled) {
      check_alignment(source, size);
      memcpy(copy.bytes, locate_global(*warp.memories, source, filled, READ), filled);
    }
    warp.copies.push_back(copy);
  }
}

// Finishes all groups of copies but the latest `count`.
inline void wait_for_copies(Warp& warp, const Instruction& instruction) {
  auto copy = warp.copies.begin();
  for (; copy != warp.copies.end(); ++copy) {
    if (copy->group >= warp.committed_groups - instruction.count) break;
    memcpy(copy->target, copy->bytes, copy->size);
  }
  warp.copies.erase(warp.copies.begin(), copy);
}

// ldmatrix and stmatrix move `count` matrices of 8 x 8 16-bit values. Lane 8 * m + r gives the
// address of row r of matrix m. Each lane holds two neighbouring values of each matrix.
inline Pointers locate_rows(Warp& warp, const Instruction& instruction, int operand, Access access) {
  return locate(warp, instruction, operand, integers::low_bits(8 * instruction.count), 16, access);
}

template <bool transposes>
uint16_t& matrix_value(const Pointers& rows, int matrix, int lane, int half) {
  int row = lane / 4;
  int column = lane % 4 * 2 + half;
  if (transposes) std::swap(row, column);
  return reinterpret_cast<uint16_t*>(rows[8 * matrix + row])[column];
}

template <bool transposes>
void load_matrices(Warp& warp, const Instruction& instruction) {
  Pointers rows = locate_rows(warp, instruction, instruction.count, READ);
  for (int matrix = 0; matrix < instruction.count; matrix++) {
    Register pairs;
    for (int lane = 0; lane < LANES; lane++) {
      Word low = matrix_value<transposes>(rows, matrix, lane, 0);
      Word high = matrix_value<transposes>(rows, matrix, lane, 1);
      pairs[lane] = high << 16 | low;
    }
    warp.write(instruction, matrix, pairs);
  }
}

template <bool transposes>
void store_matrices(Warp& warp, const Instruction& instruction) {
  Pointers rows = locate_rows(warp, instruction, 0, WRITE);
  for (int matrix = 0; matrix < instruction.count; matrix++) {
    const Register& pairs = warp.read(instruction, 1 + matrix);
    for (int lane = 0; lane < LANES; lane++) {
      matrix_value<transposes>(rows, matrix, lane, 0) = pairs[lane];
      matrix_value<transposes>(rows, matrix, lane, 1) = pairs[lane] >> 16;
    }
  }
}

constexpr NamedHandler HANDLERS[] = {
    {"ld.8", load<uint8_t>},
    {"ld.16", load<uint16_t>},
    {"ld.32", load<uint32_t>},
    {"ld.64", load<uint64_t>},
    {"ld.8.signed", load<int8_t>},
    {"ld.16.signed", load<int16_t>},
    {"ld.32.signed", load<int32_t>},
    {"ld.64.signed", load<uint64_t>},
    {"st.8", store<uint8_t>},
    {"st.16", store<uint16_t>},
    {"st.32", store<uint32_t>},
    {"st.64", store<uint64_t>},
    {"atom.add", atomic<integers::add>},
    {"atom.min", atomic<integers::minimum>},
    {"atom.max", atomic<integers::maximum>},
    {"atom.and", atomic<integers::bitwise_and>},
    {"atom.or", atomic<integers::bitwise_or>},
    {"atom.xor", atomic<integers::bitwise_xor>},
    {"atom.exch", atomic<[](integers::Inputs x) { return x.b; }>},
    {"atom.cas", atomic<compare_and_swap>},
    {"atom.add.float", atomic<add_floats<false>>},
    {"atom.add.ftz.float", atomic<add_floats<true>>},
    {"cp.async", start_copy},
    {"cp.async.commit_group", [](Warp& warp, const Instruction&) { warp.committed_groups++; }},
    {"cp.async.wait_group", wait_for_copies},
    {"ldmatrix", load_matrices<false>},
    {"ldmatrix.trans", load_matrices<true>},
    {"stmatrix", store_matrices<false>},
    {"stmatrix.trans", store_matrices<true>},
};

}  // namespace accesses
