// Reads and writes floating-point formats: f64, f32, f16, bf16, e4m3 and e5m2.
//
// Note [Rounding once]
// A double holds every value of these formats. Arithmetic on the narrower ones is done in doubles,
// and rounded to the format by `Format::encode`. That equals rounding the true result once:
// - A product of two narrow values is exact.
// - A quotient or a square root is never near enough to a tie or to a narrow value for the
//   double's own rounding to matter, unless it is exact.
// - A sum can be that near, so `sum_to_odd` keeps a trace of what was rounded off in the last bit.
#pragma once

#include <cmath>

#include "warp.h"

using Reals = PerLane<double>;

inline Word bits_of(double value) { return std::bit_cast<Word>(value); }
inline float as_f32(Word word) { return std::bit_cast<float>(uint32_t(word)); }

inline double power_of_two(int64_t exponent) {
  return std::bit_cast<double>((exponent + 1023) << 52);
}

// Whatever NaN goes into f32 arithmetic, a GPU gives this one.
inline Word f32_result(float value) {
  return value != value ? 0x7FFFFFFF : std::bit_cast<uint32_t>(value);
}

// a + b if that is exact, and otherwise whichever neighbour of it has an odd mantissa.
inline double sum_to_odd(double a, double b) {
  double sum = a + b;
  double part_of_b = sum - a;
  double error = (a - (sum - part_of_b)) + (b - part_of_b);  // NaN if the sum is infinite.
  Word is_inexact = std::fabs(error) > 0;
  Word went_outwards = (bits_of(error) ^ bits_of(sum)) >> 63 & is_inexact;
  return std::bit_cast<double>((bits_of(sum) - went_outwards) | is_inexact);
}

inline double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case NEAREST_EVEN: return std::nearbyint(value);
    case TOWARD_ZERO: return std::trunc(value);
    case DOWN: return std::floor(value);
    default: return std::ceil(value);
  }
}

// A format narrower than f64.
struct Format {
  Word mantissa_bits;
  Word sign_position;
  int64_t bias;
  Word nan;       // Every bit but the sign.
  Word largest;   // The bits of the largest finite value.
  Word infinity;  // No magnitude equals this in e4m3, which has none.

  explicit Format(Type type) {
    bool is_e4m3 = type.bits == 8 && type.mantissa_bits == 3;
    mantissa_bits = type.mantissa_bits;
    sign_position = type.bits - 1;
    bias = (1 << (sign_position - mantissa_bits - 1)) - 1;
    nan = type.mask() >> 1;
    infinity = is_e4m3 ? nan + 1 : nan >> mantissa_bits << mantissa_bits;
    largest = is_e4m3 ? nan - 1 : infinity - 1;
  }

  // Ignores the bits above the format's.
  double decode(Word word) const {
    Word magnitude = word & nan;
    // With the fields aligned to a double's, only the bias is wrong, also for a subnormal.
    double aligned = std::bit_cast<double>(magnitude << (52 - mantissa_bits));
    double value = aligned * power_of_two(1023 - bias);
    value = int64_t(magnitude) > int64_t(largest) ? double(NAN) : value;
    value = magnitude == infinity ? double(INFINITY) : value;
    return std::bit_cast<double>(bits_of(value) | word >> sign_position << 63);
  }

  // fp8 must saturate: PTX has no other conversion to it.
  Word encode(double value, Rounding rounding, bool saturates) const {
    int64_t exponent = int64_t(bits_of(value) >> 52 & 0x7FF) - 1023;
    exponent = std::clamp<int64_t>(exponent, 1 - bias, 2 * bias);
    // The value in units of its last place. A carry out of the mantissa raises the exponent.
    double units = round_to_integer(value * power_of_two(mantissa_bits - exponent), rounding);
    Word mantissa = bits_of(std::fabs(units) + 0x1p52) - bits_of(0x1p52);
    Word magnitude = ((exponent + bias - 1) << mantissa_bits) + mantissa;

    Word is_negative = bits_of(value) >> 63;
    bool rounds_inwards = rounding == TOWARD_ZERO || rounding == (is_negative ? UP : DOWN);
    Word overflow = saturates || (rounds_inwards && !std::isinf(value)) ? largest : infinity;
    magnitude = int64_t(magnitude) > int64_t(largest) ? overflow : magnitude;
    return value != value ? nan : is_negative << sign_position | magnitude;
  }
};

// Makes a subnormal a zero of the same sign.
inline Word flush(Word word, Type type) {
  Word magnitude = type.mask() >> 1;
  return (word & magnitude) >> type.mantissa_bits ? word : word & ~magnitude;
}

// One part of each lane's register, as doubles.
[[gnu::noinline]] inline Reals decode_lanes(const Register& packed, Type type, int part,
                                            int flags) {
  Register words;
  Word shift = part * type.bits;
  for (int lane = 0; lane < LANES; lane++) words[lane] = packed[lane] >> shift;
  if (flags & FTZ) {
    for (int lane = 0; lane < LANES; lane++) words[lane] = flush(words[lane], type);
  }
  Reals values;
  if (type.bits == 64) {
    values = std::bit_cast<Reals>(words);
  } else if (type.bits == 32) {
    for (int lane = 0; lane < LANES; lane++) values[lane] = as_f32(words[lane]);
  } else {
    Format format(type);
    for (int lane = 0; lane < LANES; lane++) values[lane] = format.decode(words[lane]);
  }
  return values;
}

// Rounds each lane's value into one part of its register, which must be zero so far.
[[gnu::noinline]] inline void encode_lanes(Reals& values, Type type, int part, Rounding rounding,
                                           int flags, Register& packed) {
  if (flags & SAT) {
    for (double& value : values.values) value = value > 0 ? std::min(value, 1.0) : 0.0;
  }
  if (flags & RELU) {
    for (double& value : values.values) value = value <= 0 ? 0.0 : value;
  }
  Register words;
  bool saturates = flags & SATFINITE;
  if (type.bits == 64) {
    words = std::bit_cast<Register>(values);
  } else if (rounding != NEAREST_EVEN) {
    Format format(type);
    for (int lane = 0; lane < LANES; lane++) {
      words[lane] = format.encode(values[lane], rounding, saturates);
    }
  } else if (type.bits == 32) {
    for (int lane = 0; lane < LANES; lane++) words[lane] = f32_result(float(values[lane]));
  } else {
    // The common rounding has its own loop, which the compiler can vectorise.
    Format format(type);
    for (int lane = 0; lane < LANES; lane++) {
      words[lane] = format.encode(values[lane], NEAREST_EVEN, saturates);
    }
  }
  if (flags & FTZ) {
    for (int lane = 0; lane < LANES; lane++) words[lane] = flush(words[lane], type);
  }
  Word shift = part * type.bits;
  for (int lane = 0; lane < LANES; lane++) packed[lane] |= words[lane] << shift;
}
