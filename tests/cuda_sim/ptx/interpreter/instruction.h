// A decoded instruction. native.py mirrors these structures field by field.
#pragma once

#include <bit>
#include <cstdarg>
#include <cstdint>
#include <cstdio>

// One thread's register. Every register is 64 bits wide here, and its bits above the declared
// width are arbitrary, so whoever reads a narrower value must truncate or extend it.
using Word = uint64_t;

struct Type {
  int32_t bits;           // Of one value. A predicate has 1.
  int32_t parts;          // The values in one register: 2 for bf16x2 and its like.
  int32_t is_signed;      // For integers.
  int32_t mantissa_bits;  // Zero for integers.

  Word mask() const { return ~Word(0) >> (64 - bits); }
  int bytes() const { return bits * parts / 8; }

  // The low `bits` of a word as a 64-bit integer.
  Word extend(Word word) const {
    Word sign = Word(is_signed) << (bits - 1);
    return ((word & mask()) ^ sign) - sign;
  }

  // Maps integers of this type to signed 64-bit ones in the same order.
  int64_t rank(Word word) const { return extend(word) ^ (Word(!is_signed) << 63); }
};

enum Rounding : int32_t { NEAREST_EVEN, TOWARD_ZERO, DOWN, UP };
enum Space : int32_t { GLOBAL, SHARED, LOCAL, PARAMETER };

// A comparison is the set of outcomes for which it holds.
enum Outcome : int32_t { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

enum Flag : int32_t {
  FTZ = 1,        // Subnormal inputs and results become zero.
  SAT = 2,        // Results are clamped to [0, 1].
  SATFINITE = 4,  // Results that overflow become the largest finite value.
  RELU = 8,       // Negative results become zero.
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

constexpr int32_t NO_REGISTER = -1;

struct Instruction {
  Handler execute;
  int64_t offset;  // What is added to an address, or the target of a branch.
  Type type;
  Type source;  // The type that cvt converts from.
  Rounding rounding;
  int32_t flags;
  int32_t outcomes;
  Space space;
  int32_t count;       // The length of a vector, or of a table of branch targets.
  int32_t guard;       // The register of `@p`, or NO_REGISTER.
  int32_t is_negated;  // Whether the guard is `@!p`.
  int32_t members;     // The register that names the lanes that must arrive, or NO_REGISTER.
  // Registers, results first. A constant has a register of its own.
  int32_t operands[17];
};

// An entry of the tables from which the rules in Python choose.
struct NamedHandler {
  const char* name;
  Handler execute;
};

// Ends the launch, and becomes a PtxError.
struct Fault {
  char message[512];
};

[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  Fault fault;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault.message, sizeof fault.message, format, arguments);
  va_end(arguments);
  throw fault;
}
