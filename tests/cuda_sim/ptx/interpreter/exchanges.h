// Instructions in which the lanes of a warp exchange values. control.h has already checked that
// all the member lanes are active.
#pragma once

#include "integers.h"

namespace exchanges {

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// shfl value|is_in_range, a, b, c. `c` splits the warp into segments, and bounds the source lane.
template <Shuffle mode>
void shuffle(Warp& warp, const Instruction& instruction) {
  const Register& a = warp.read(instruction, 2);
  const Register& b = warp.read(instruction, 3);
  const Register& c = warp.read(instruction, 4);
  Register values;
  Register is_in_range;
  for (int lane = 0; lane < LANES; lane++) {
    int distance = b[lane] & 31;
    int segment = c[lane] >> 8 & 31;
    int bound = (lane & segment) | (c[lane] & 31 & ~segment);
    int source = mode == Shuffle::UP          ? lane - distance
                 : mode == Shuffle::DOWN      ? lane + distance
                 : mode == Shuffle::BUTTERFLY ? lane ^ distance
                                              : (lane & segment) | (distance & ~segment);
    is_in_range[lane] = mode == Shuffle::UP ? source >= bound : source <= bound;
    if (!is_in_range[lane]) source = lane;
    // PTX leaves undefined what an inactive lane gives.
    values[lane] = has_lane(warp.active, source) ? a[source] : ~Word(0);
  }
  warp.write(instruction, 0, values);
  warp.write(instruction, 1, is_in_range);
}

template <auto combine>
void reduce(Warp& warp, const Instruction& instruction) {
  const Register& values = warp.read(instruction, 1);
  const Register& members = warp.registers[instruction.members];
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    Mask group = members[lane];
    if (lane > 0 && group == Mask(members[lane - 1])) {
      result[lane] = result[lane - 1];
      continue;
    }
    result[lane] = group ? values[std::countr_zero(group)] : 0;
    for (Mask rest = group & (group - 1); rest; rest &= rest - 1) {
      Word value = values[std::countr_zero(rest)];
      result[lane] = combine(integers::Inputs{instruction.type, result[lane], value});
    }
  }
  warp.write(instruction, 0, result);
}

template <auto decide>
void vote(Warp& warp, const Instruction& instruction) {
  Mask ayes = lanes_where(warp.read(instruction, 1));
  const Register& members = warp.registers[instruction.members];
  Register result;
  for (int lane = 0; lane < LANES; lane++) {
    result[lane] = decide(ayes & Mask(members[lane]), Mask(members[lane]));
  }
  warp.write(instruction, 0, result);
}

constexpr NamedHandler HANDLERS[] = {
    {"shfl.up", shuffle<Shuffle::UP>},
    {"shfl.down", shuffle<Shuffle::DOWN>},
    {"shfl.bfly", shuffle<Shuffle::BUTTERFLY>},
    {"shfl.idx", shuffle<Shuffle::INDEX>},
    {"redux.add", reduce<integers::add>},
    {"redux.min", reduce<integers::minimum>},
    {"redux.max", reduce<integers::maximum>},
    {"redux.and", reduce<integers::bitwise_and>},
    {"redux.or", reduce<integers::bitwise_or>},
    {"redux.xor", reduce<integers::bitwise_xor>},
    {"vote.all", vote<[](Mask ayes, Mask members) { return ayes == members; }>},
    {"vote.any", vote<[](Mask ayes, Mask) { return ayes != 0; }>},
    {"vote.uni", vote<[](Mask ayes, Mask members) { return ayes == members || ayes == 0; }>},
    {"vote.ballot", vote<[](Mask ayes, Mask) { return ayes; }>},
};

}  // namespace exchanges
