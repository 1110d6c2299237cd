// Loads, stores and atomics. The operands are the results, then the address, then the inputs.
#pragma once

#include <cstring>
#include <tuple>

#include "addresses.h"
#include "formats.h"
#include "integers.h"

namespace accesses {

// An integer of `size` bytes, or of 8 if that is more.
template <int size>
using Unsigned = std::tuple_element_t<std::countr_zero(unsigned(size)),
                                      std::tuple<uint8_t, uint16_t, uint32_t, Word, Word>>;

// Each lane moves its whole vector of `size` bytes at once, as one or two words.
template <int size>
void load(Warp& warp, const Instruction& instruction) {
  using Piece = Unsigned<size>;
  Places places = locate(warp, instruction, instruction.count, warp.active, size, READ);
  Register words[2];
  for (int word = 0; word * 8 < size; word++) {
    if (places.is_uniform) {
      broadcast(words[word], places.of<Piece>(0)[word]);
    } else {
#pragma GCC unroll 32
      for (int lane = 0; lane < LANES; lane++) words[word][lane] = places.of<Piece>(lane)[word];
    }
  }
  Type type = instruction.type;
  for (int index = 0; index < instruction.count; index++) {
    const Register& word = words[index * type.bits / 64];
    Word shift = index * type.bits % 64;
    Register values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = type.extend(word[lane] >> shift);
    warp.write(instruction, index, values);
  }
}

template <int size>
void store(Warp& warp, const Instruction& instruction) {
  Type type = instruction.type;
  Register words[(size + 7) / 8] = {};
  for (int index = 0; index < instruction.count; index++) {
    const Register& values = warp.read(instruction, 1 + index);
    Register& word = words[index * type.bits / 64];
    Word shift = index * type.bits % 64;
    for (int lane = 0; lane < LANES; lane++) word[lane] |= (values[lane] & type.mask()) << shift;
  }
  Places places = locate(warp, instruction, 0, warp.active, size, WRITE);
  for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
    int lane = std::countr_zero(lanes);
    auto* place = places.of<Unsigned<size>>(lane);
    for (int word = 0; word * 8 < size; word++) place[word] = words[word][lane];
  }
}

// Lanes take turns, and each gets the value that it found. `update` has that value as `a`.
template <auto update>
void atomic(Warp& warp, const Instruction& instruction) {
  int count = instruction.count;
  int size = instruction.type.bytes();
  Places places = locate(warp, instruction, count, warp.active, count * size, WRITE);
  for (int index = 0; index < count; index++) {
    const Register& b = warp.read(instruction, count + 1 + index);
    const Register& c = warp.read(instruction, count + 2);  // Only cas has it.
    Register found = {};
    for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
      int lane = std::countr_zero(lanes);
      uint8_t* place = places.of<uint8_t>(lane) + index * size;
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
  Places targets = locate(warp, instruction, 0, warp.active, size, WRITE);
  for (Mask lanes = warp.active; lanes; lanes &= lanes - 1) {
    int lane = std::countr_zero(lanes);
    Word source = warp.read(instruction, 1)[lane] + warp.read(instruction, 3)[lane];
    uint32_t filled = warp.read(instruction, 2)[lane];
    if (filled > uint32_t(size)) fail("a copy of %d bytes cannot read %u", size, filled);
    PendingCopy copy = {warp.committed_groups, targets.of<uint8_t>(lane), size};
    if (filled) {
      check_alignment(source, size);
      warp.memories->global.touch(source, filled, READ);
      warp.memories->global.total_bytes[READ] += filled;
      memcpy(copy.bytes, reinterpret_cast<void*>(source), filled);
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
inline Places locate_rows(Warp& warp, const Instruction& instruction, int operand, Access access) {
  return locate(warp, instruction, operand, integers::low_bits(8 * instruction.count), 16, access);
}

template <bool transposes>
uint16_t& matrix_value(const Places& rows, int matrix, int lane, int half) {
  int row = lane / 4;
  int column = lane % 4 * 2 + half;
  if (transposes) std::swap(row, column);
  return rows.of<uint16_t>(8 * matrix + row)[column];
}

template <bool transposes>
void load_matrices(Warp& warp, const Instruction& instruction) {
  Places rows = locate_rows(warp, instruction, instruction.count, READ);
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
  Places rows = locate_rows(warp, instruction, 0, WRITE);
  for (int matrix = 0; matrix < instruction.count; matrix++) {
    const Register& pairs = warp.read(instruction, 1 + matrix);
    for (int lane = 0; lane < LANES; lane++) {
      matrix_value<transposes>(rows, matrix, lane, 0) = pairs[lane];
      matrix_value<transposes>(rows, matrix, lane, 1) = pairs[lane] >> 16;
    }
  }
}

constexpr NamedHandler HANDLERS[] = {
    {"ld.1", load<1>},
    {"ld.2", load<2>},
    {"ld.4", load<4>},
    {"ld.8", load<8>},
    {"ld.16", load<16>},
    {"st.1", store<1>},
    {"st.2", store<2>},
    {"st.4", store<4>},
    {"st.8", store<8>},
    {"st.16", store<16>},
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
