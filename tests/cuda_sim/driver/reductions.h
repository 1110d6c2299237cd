// NCCL's data types, and its arithmetic on them.
#pragma once

#include <bit>

#include "peers.h"

namespace sim {

// In the order of ncclDataType_t and ncclRedOp_t.
enum DataType { I8, U8, I32, U32, I64, U64, FP16, FP32, FP64, BF16, E4M3, E5M2, DATA_TYPES };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, REDUCTIONS };

constexpr size_t ELEMENT_BYTES[DATA_TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Combines `parts` in the order given, and rounds to the data type after each, as a ring does.
template <typename T, typename Wide = T>
Bytes reduce_as(const std::vector<Bytes> &parts, Reduction reduction) {
  Bytes result = parts[0];
  T *totals = reinterpret_cast<T *>(result.data());
  size_t count = result.size() / sizeof(T);
  for (size_t part = 1; part < parts.size(); part++) {
    const T *terms = reinterpret_cast<const T *>(parts[part].data());
    for (size_t i = 0; i < count; i++) {
      Wide total = totals[i];
      Wide term = terms[i];
      // Like CUDA's `fmaxf`, NCCL's maximum and minimum drop a NaN.
      if (reduction == MAXIMUM) total = term > total || total != total ? term : total;
      else if (reduction == MINIMUM) total = term < total || total != total ? term : total;
      else if (reduction == PRODUCT) total *= term;
      else total += term;
      totals[i] = T(total);
    }
  }
  if (reduction == AVERAGE)
    for (size_t i = 0; i < count; i++) totals[i] = T(Wide(totals[i]) / Wide(parts.size()));
  return result;
}

inline Bytes reduce(const std::vector<Bytes> &parts, DataType type, Reduction reduction) {
  switch (type) {
    case I8: return reduce_as<int8_t>(parts, reduction);
    case U8: return reduce_as<uint8_t>(parts, reduction);
    case I32: return reduce_as<int32_t>(parts, reduction);
    case U32: return reduce_as<uint32_t>(parts, reduction);
    case I64: return reduce_as<int64_t>(parts, reduction);
    case U64: return reduce_as<uint64_t>(parts, reduction);
    case FP16: return reduce_as<_Float16, float>(parts, reduction);
    case FP32: return reduce_as<float>(parts, reduction);
    case FP64: return reduce_as<double>(parts, reduction);
    case BF16: return reduce_as<Bfloat16, float>(parts, reduction);
    default:
      fault("the simulator does not know reductions of fp8");
      return parts[0];
  }
}

}  // namespace sim
