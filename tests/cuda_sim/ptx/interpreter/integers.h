// Integer arithmetic, logic, bit fields and moves.
#pragma once

#include "warp.h"

namespace integers {

// One lane's inputs, as they lie in the registers.
struct Inputs {
  Type type;
  Word a, b, c, d;
};

template <auto compute>
void each_lane(Warp& warp, const Instruction& instruction) {
  const Register& a = warp.read(instruction, 1);
  const Register& b = warp.read(instruction, 2);
  const Register& c = warp.read(instruction, 3);
  const Register& d = warp.read(instruction, 4);
  Type type = instruction.type;
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    result[lane] = compute(Inputs{type, a[lane], b[lane], c[lane], d[lane]});
  }
  warp.write(instruction, 0, result);
}

// Applies an operation to both halves of s16x2 or u16x2.
template <auto compute>
Word on_halves(Inputs x) {
  Word low = compute(x) & 0xFFFF;
  Word high = compute(Inputs{x.type, x.a >> 16, x.b >> 16}) & 0xFFFF;
  return high << 16 | low;
}

inline Word add(Inputs x) { return x.a + x.b; }
inline Word minimum(Inputs x) { return x.type.rank(x.a) < x.type.rank(x.b) ? x.a : x.b; }
inline Word maximum(Inputs x) { return x.type.rank(x.a) > x.type.rank(x.b) ? x.a : x.b; }
inline Word bitwise_and(Inputs x) { return x.a & x.b; }
inline Word bitwise_or(Inputs x) { return x.a | x.b; }
inline Word bitwise_xor(Inputs x) { return x.a ^ x.b; }

// The whole product of narrow types, and so both mul.lo and mul.wide.
inline Word multiply(Inputs x) { return x.type.extend(x.a) * x.type.extend(x.b); }

inline Word multiply_high(Inputs x) {
  if (x.type.bits < 64) return multiply(x) >> x.type.bits;
  if (x.type.is_signed) return __int128(int64_t(x.a)) * int64_t(x.b) >> 64;
  return static_cast<unsigned __int128>(x.a) * x.b >> 64;
}

// A GPU does not trap on a zero divisor, and masked-off elements often have one.
inline Word divide(Inputs x) {
  Word a = x.type.extend(x.a);
  Word b = x.type.extend(x.b);
  if (b == 0) return ~Word(0);
  if (!x.type.is_signed) return a / b;
  // The host traps when it divides the most negative integer by -1.
  return int64_t(b) == -1 ? -a : int64_t(a) / int64_t(b);
}

inline Word shift_left(Inputs x) {
  Word amount = uint32_t(x.b);
  return (x.a << (amount & 63)) & -Word(amount < 64);
}

inline Word shift_right(Inputs x) {
  Word amount = uint32_t(x.b);
  Word value = x.type.extend(x.a);
  Word fill = -(value >> 63 & x.type.is_signed);
  return (((value ^ fill) >> (amount & 63)) & -Word(amount < 64)) ^ fill;
}

template <bool is_left, bool clamps>
Word funnel_shift(Inputs x) {
  Word amount = clamps ? std::min(uint32_t(x.c), 32u) : x.c & 31;
  Word both = x.b << 32 | uint32_t(x.a);
  return is_left ? both << amount >> 32 : both >> amount;
}

inline Word low_bits(Word count) { return count < 64 ? (Word(1) << count) - 1 : ~Word(0); }

inline Word extract_field(Inputs x) {
  Word length = x.c & 0xFF;
  if (length == 0) return 0;
  Word field = shift_right({x.type, x.a, x.b & 0xFF}) & low_bits(length);
  bool is_negative = x.type.is_signed && length < 64 && field >> (length - 1);
  return is_negative ? field | ~low_bits(length) : field;
}

inline Word insert_field(Inputs x) {
  Word position = x.c & 0xFF;
  if (position >= 64) return x.b;
  Word field = low_bits(x.d & 0xFF) << position;
  return (x.b & ~field) | (x.a << position & field);
}

inline Word permute_bytes(Inputs x) {
  Word both = x.b << 32 | uint32_t(x.a);
  Word result = 0;
#pragma GCC unroll 4
  for (int index = 0; index < 4; index++) {
    Word selector = x.c >> 4 * index;
    Word byte = both >> (selector & 7) * 8 & 0xFF;
    Word sign = -(byte >> 7) & 0xFF;
    Word wants_sign = -(selector >> 3 & 1);
    result |= ((sign & wants_sign) | (byte & ~wants_sign)) << 8 * index;
  }
  return result;
}

// lop3: `d` is the truth table of a function of three bits.
inline Word look_up_logic(Inputs x) {
  Word result = 0;
  for (int row = 0; row < 8; row++) {
    Word matches = (row & 4 ? x.a : ~x.a) & (row & 2 ? x.b : ~x.b) & (row & 1 ? x.c : ~x.c);
    result |= matches & -(x.d >> row & 1);
  }
  return result;
}

inline Word reverse_bits(Inputs x) {
  Word result = 0;
  for (int bit = 0; bit < x.type.bits; bit++) result = result << 1 | (x.a >> bit & 1);
  return result;
}

inline Word leading_zeros(Inputs x) { return x.type.bits - std::bit_width(x.a & x.type.mask()); }

inline void compare(Warp& warp, const Instruction& instruction) {
  const Register& a = warp.read(instruction, 1);
  const Register& b = warp.read(instruction, 2);
  Type type = instruction.type;
  Word outcomes = instruction.outcomes;
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    int64_t left = type.rank(a[lane]);
    int64_t right = type.rank(b[lane]);
    Word outcome = left < right ? Word(LESS) : left > right ? Word(GREATER) : Word(EQUAL);
    result[lane] = (outcome & outcomes) != 0;
  }
  warp.write(instruction, 0, result);
}

// A step of arithmetic on long numbers: d, a, b, c, the carry in and the carry out. `compute` gives
// the result before the carry, in which the bit above the type's is the new carry or borrow.
template <auto compute, int carry_sign>
void with_carry(Warp& warp, const Instruction& instruction) {
  Type type = instruction.type;
  Register result;
  Register carry;
  for (int lane = 0; lane < LANES; lane++) {
    auto input = [&](int operand) { return warp.read(instruction, operand)[lane] & type.mask(); };
    __int128 total = compute(Inputs{type, input(1), input(2), input(3)});
    total += carry_sign * int(input(4));
    result[lane] = total;
    carry[lane] = total >> type.bits & 1;
  }
  warp.write(instruction, 0, result);
  warp.write(instruction, 5, carry);
}

template <auto product>
__int128 wide_mad(Inputs x) {
  return __int128(product(x) & x.type.mask()) + x.c;
}

// mov d, {a, b, ...}
inline void pack(Warp& warp, const Instruction& instruction) {
  Word bits = instruction.type.bits / instruction.count;
  Word mask = low_bits(bits);
  Register result = {};
  for (int index = 0; index < instruction.count; index++) {
    const Register& part = warp.read(instruction, 1 + index);
    for (int lane = 0; lane < LANES; lane++) result[lane] |= (part[lane] & mask) << index * bits;
  }
  warp.write(instruction, 0, result);
}

// mov {a, b, ...}, d
inline void unpack(Warp& warp, const Instruction& instruction) {
  Word bits = instruction.type.bits / instruction.count;
  const Register& whole = warp.read(instruction, instruction.count);
  for (int index = 0; index < instruction.count; index++) {
    Register part;
    for (int lane = 0; lane < LANES; lane++) part[lane] = whole[lane] >> index * bits;
    warp.write(instruction, index, part);
  }
}

constexpr NamedHandler HANDLERS[] = {
    {"mov", each_lane<[](Inputs x) { return x.a; }>},
    {"mov.pack", pack},
    {"mov.unpack", unpack},
    {"selp", each_lane<[](Inputs x) { return x.c & 1 ? x.a : x.b; }>},
    {"setp", compare},
    {"add", each_lane<add>},
    {"sub", each_lane<[](Inputs x) { return x.a - x.b; }>},
    {"neg", each_lane<[](Inputs x) { return -x.a; }>},
    {"abs", each_lane<[](Inputs x) { return x.type.rank(x.a) < 0 ? -x.a : x.a; }>},
    {"min", each_lane<minimum>},
    {"max", each_lane<maximum>},
    {"add.x2", each_lane<on_halves<add>>},
    {"min.x2", each_lane<on_halves<minimum>>},
    {"max.x2", each_lane<on_halves<maximum>>},
    {"mul", each_lane<multiply>},
    {"mul.hi", each_lane<multiply_high>},
    {"mad", each_lane<[](Inputs x) { return multiply(x) + x.c; }>},
    {"mad.hi", each_lane<[](Inputs x) { return multiply_high(x) + x.c; }>},
    {"add.carry", with_carry<[](Inputs x) { return __int128(x.a) + x.b; }, +1>},
    {"sub.carry", with_carry<[](Inputs x) { return __int128(x.a) - x.b; }, -1>},
    {"mad.lo.carry", with_carry<wide_mad<multiply>, +1>},
    {"mad.hi.carry", with_carry<wide_mad<multiply_high>, +1>},
    {"div", each_lane<divide>},
    {"rem", each_lane<[](Inputs x) { return x.a - divide(x) * x.b; }>},
    {"and", each_lane<bitwise_and>},
    {"or", each_lane<bitwise_or>},
    {"xor", each_lane<bitwise_xor>},
    {"not", each_lane<[](Inputs x) { return ~x.a; }>},
    {"lop3", each_lane<look_up_logic>},
    {"shl", each_lane<shift_left>},
    {"shr", each_lane<shift_right>},
    {"shf.l.clamp", each_lane<funnel_shift<true, true>>},
    {"shf.l.wrap", each_lane<funnel_shift<true, false>>},
    {"shf.r.clamp", each_lane<funnel_shift<false, true>>},
    {"shf.r.wrap", each_lane<funnel_shift<false, false>>},
    {"bfe", each_lane<extract_field>},
    {"bfi", each_lane<insert_field>},
    {"prmt", each_lane<permute_bytes>},
    {"brev", each_lane<reverse_bits>},
    {"clz", each_lane<leading_zeros>},
    {"popc", each_lane<[](Inputs x) { return std::popcount(x.a & x.type.mask()); }>},
};

}  // namespace integers
