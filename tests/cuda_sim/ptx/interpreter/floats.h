// Floating-point arithmetic and comparisons. See Note [Rounding once].
//
// An approximate instruction, such as ex2.approx or div.full, gives the correctly rounded result.
// That is within PTX's error bound, but a GPU's last bits may differ.
#pragma once

#include "formats.h"

namespace floats {

struct Inputs {
  double a, b, c;
  Rounding rounding;
};

template <int arity, auto compute>
void each_lane(Warp& warp, const Instruction& instruction) {
  Type type = instruction.type;
  Rounding rounding = instruction.rounding;
  Register result = {};
  for (int part = 0; part < type.parts; part++) {
    auto input = [&](int operand) {
      if (operand > arity) return Reals{};
      return decode_lanes(warp.read(instruction, operand), type, part, instruction.flags);
    };
    Reals a = input(1);
    Reals b = input(2);
    Reals c = input(3);
    Reals values;
    for (int lane = 0; lane < LANES; lane++) {
      values[lane] = compute(Inputs{a[lane], b[lane], c[lane], rounding});
    }
    encode_lanes(values, type, part, rounding, instruction.flags, result);
  }
  warp.write(instruction, 0, result);
}

// Most arithmetic is f32, rounded to nearest, with no flag. The host does just that, and faster.
template <auto compute>
void plain_f32(Warp& warp, const Instruction& instruction) {
  const Register& a = warp.read(instruction, 1);
  const Register& b = warp.read(instruction, 2);
  const Register& c = warp.read(instruction, 3);
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    result[lane] = f32_result(compute(as_f32(a[lane]), as_f32(b[lane]), as_f32(c[lane])));
  }
  warp.write(instruction, 0, result);
}

// Values that cancel give -0 when rounding down, and +0 otherwise.
inline double sum(double a, double b, Rounding rounding) {
  return rounding == DOWN ? -sum_to_odd(-a, -b) : sum_to_odd(a, b);
}

// -0 is less than +0. A NaN loses to a number, unless the instruction has .NaN.
template <bool is_maximum, bool nan_wins>
double extremum(Inputs x) {
  double result = (is_maximum ? x.a > x.b : x.a < x.b) ? x.a : x.b;
  Word tie = is_maximum ? bits_of(x.a) & bits_of(x.b) : bits_of(x.a) | bits_of(x.b);
  result = x.a == x.b ? std::bit_cast<double>(tie) : result;
  if (nan_wins) return x.a != x.a ? x.a : result;
  return x.b != x.b ? x.a : result;
}

// A GPU multiplies by the reciprocal, which it flushes to zero when the divisor is this large.
inline double divide_approximately(Inputs x) {
  return std::fabs(x.b) > 0x1p126 ? x.a * std::copysign(0.0, x.b) : x.a / x.b;
}

// The results come first: one predicate for each part.
inline void compare(Warp& warp, const Instruction& instruction) {
  Type type = instruction.type;
  Word outcomes = instruction.outcomes;
  for (int part = 0; part < type.parts; part++) {
    Reals a = decode_lanes(warp.read(instruction, type.parts), type, part, instruction.flags);
    Reals b = decode_lanes(warp.read(instruction, type.parts + 1), type, part, instruction.flags);
    Register result;
    for (int lane = 0; lane < LANES; lane++) {
      Word outcome = UNORDERED;
      outcome = a[lane] < b[lane] ? Word(LESS) : outcome;
      outcome = a[lane] == b[lane] ? Word(EQUAL) : outcome;
      outcome = a[lane] > b[lane] ? Word(GREATER) : outcome;
      result[lane] = (outcome & outcomes) != 0;
    }
    warp.write(instruction, part, result);
  }
}

constexpr NamedHandler HANDLERS[] = {
    {"setp.float", compare},
    {"add.float", each_lane<2, [](Inputs x) { return sum(x.a, x.b, x.rounding); }>},
    {"sub.float", each_lane<2, [](Inputs x) { return sum(x.a, -x.b, x.rounding); }>},
    {"fma.float", each_lane<3, [](Inputs x) { return sum(x.a * x.b, x.c, x.rounding); }>},
    {"mul.float", each_lane<2, [](Inputs x) { return x.a * x.b; }>},
    {"div.float", each_lane<2, [](Inputs x) { return x.a / x.b; }>},
    {"div.approx.float", each_lane<2, divide_approximately>},
    {"neg.float", each_lane<1, [](Inputs x) { return -x.a; }>},
    {"abs.float", each_lane<1, [](Inputs x) { return std::fabs(x.a); }>},
    {"copysign.float", each_lane<2, [](Inputs x) { return std::copysign(x.b, x.a); }>},
    {"min.float", each_lane<2, extremum<false, false>>},
    {"max.float", each_lane<2, extremum<true, false>>},
    {"min.NaN.float", each_lane<2, extremum<false, true>>},
    {"max.NaN.float", each_lane<2, extremum<true, true>>},
    {"rcp.float", each_lane<1, [](Inputs x) { return 1 / x.a; }>},
    {"sqrt.float", each_lane<1, [](Inputs x) { return std::sqrt(x.a); }>},
    {"rsqrt.float", each_lane<1, [](Inputs x) { return 1 / std::sqrt(x.a); }>},
    {"ex2.float", each_lane<1, [](Inputs x) { return std::exp2(x.a); }>},
    {"lg2.float", each_lane<1, [](Inputs x) { return std::log2(x.a); }>},
    {"sin.float", each_lane<1, [](Inputs x) { return std::sin(x.a); }>},
    {"cos.float", each_lane<1, [](Inputs x) { return std::cos(x.a); }>},
    {"tanh.float", each_lane<1, [](Inputs x) { return std::tanh(x.a); }>},
    {"add.f64", each_lane<2, [](Inputs x) { return x.a + x.b; }>},
    {"sub.f64", each_lane<2, [](Inputs x) { return x.a - x.b; }>},
    {"fma.f64", each_lane<3, [](Inputs x) { return std::fma(x.a, x.b, x.c); }>},
    {"add.f32", plain_f32<[](float a, float b, float) { return a + b; }>},
    {"sub.f32", plain_f32<[](float a, float b, float) { return a - b; }>},
    {"mul.f32", plain_f32<[](float a, float b, float) { return a * b; }>},
    {"div.f32", plain_f32<[](float a, float b, float) { return a / b; }>},
    {"fma.f32", plain_f32<[](float a, float b, float c) { return std::fma(a, b, c); }>},
};

}  // namespace floats
