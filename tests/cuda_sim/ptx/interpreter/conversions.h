// cvt, between and among integers and floats. See Note [Rounding once].
#pragma once

#include "formats.h"

namespace conversions {

// cvt.ftz concerns only whichever side is f32.
inline int flags_for(Type type, const Instruction& instruction) {
  return type.bits == 32 ? instruction.flags : instruction.flags & ~FTZ;
}

inline Reals read_source(Warp& warp, const Instruction& instruction, int operand, int part) {
  Type source = instruction.source;
  int flags = flags_for(source, instruction);
  return decode_lanes(warp.read(instruction, operand), source, part, flags);
}

inline void integer_to_integer(Warp& warp, const Instruction& instruction) {
  const Register& input = warp.read(instruction, 1);
  Type source = instruction.source;
  Type type = instruction.type;
  Register result;
  for (int lane = 0; lane < LANES; lane++) result[lane] = type.extend(source.extend(input[lane]));
  warp.write(instruction, 0, result);
}

inline void integer_to_float(Warp& warp, const Instruction& instruction) {
  const Register& input = warp.read(instruction, 1);
  Type source = instruction.source;
  Type type = instruction.type;
  Reals values;
  for (int lane = 0; lane < LANES; lane++) {
    // A double holds each half of a 64-bit integer exactly, but not always their sum.
    Word integer = source.extend(input[lane]);
    double high = source.is_signed ? double(int32_t(integer >> 32)) : double(integer >> 32);
    double low = uint32_t(integer);
    values[lane] = type.bits == 64 ? high * 0x1p32 + low : sum_to_odd(high * 0x1p32, low);
  }
  Register result = {};
  encode_lanes(values, type, 0, instruction.rounding, flags_for(type, instruction), result);
  warp.write(instruction, 0, result);
}

// Values out of range saturate.
inline void float_to_integer(Warp& warp, const Instruction& instruction) {
  Reals values = read_source(warp, instruction, 1, 0);
  Type type = instruction.type;
  Word largest = type.mask() >> type.is_signed;
  double above = power_of_two(type.bits - type.is_signed);
  double lowest = type.is_signed ? -above : 0;
  bool involves_64_bits = type.bits == 64 || instruction.source.bits == 64;
  Word from_nan = involves_64_bits ? type.extend(Word(1) << (type.bits - 1)) : 0;
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    double value = round_to_integer(values[lane], instruction.rounding);
    if (value != value) {
      result[lane] = from_nan;
    } else if (value >= above) {
      result[lane] = largest;
    } else {
      result[lane] = value < 0 ? Word(int64_t(std::max(value, lowest))) : Word(value);
    }
  }
  warp.write(instruction, 0, result);
}

// floor, ceil, trunc and rint.
inline void float_to_integral(Warp& warp, const Instruction& instruction) {
  Reals values = read_source(warp, instruction, 1, 0);
  for (double& value : values.values) value = round_to_integer(value, instruction.rounding);
  Register result = {};
  encode_lanes(values, instruction.type, 0, NEAREST_EVEN, instruction.flags, result);
  warp.write(instruction, 0, result);
}

// A pair comes from a pair, or from two operands of which the first gives the upper part.
inline void float_to_float(Warp& warp, const Instruction& instruction) {
  Type type = instruction.type;
  Register result = {};
  for (int part = 0; part < type.parts; part++) {
    Reals values = instruction.source.parts == 2
                       ? read_source(warp, instruction, 1, part)
                       : read_source(warp, instruction, type.parts - part, 0);
    encode_lanes(values, type, part, instruction.rounding, flags_for(type, instruction), result);
  }
  warp.write(instruction, 0, result);
}

// A GPU only shifts, so a NaN keeps its sign and payload.
inline void bf16_to_f32(Warp& warp, const Instruction& instruction) {
  const Register& input = warp.read(instruction, 1);
  Register result;
  for (int lane = 0; lane < LANES; lane++) result[lane] = input[lane] << 16;
  warp.write(instruction, 0, result);
}

constexpr NamedHandler HANDLERS[] = {
    {"cvt.integer.integer", integer_to_integer},
    {"cvt.float.integer", integer_to_float},
    {"cvt.integer.float", float_to_integer},
    {"cvt.integral.float", float_to_integral},
    {"cvt.float.float", float_to_float},
    {"cvt.f32.bf16", bf16_to_f32},
};

}  // namespace conversions
