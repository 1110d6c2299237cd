// Branches, barriers, and the order in which lanes and warps run.
//
// A block's warps run one after another, each up to the next barrier. So a kernel that lacks a
// barrier reads shared memory before a later warp has written it, and gets a wrong value.
#pragma once

#include <cstring>

#include "warp.h"

namespace control {

inline void jump(Warp& warp, Mask lanes, int32_t target) {
  if (lanes == warp.running.lanes) {
    warp.running.next = target;
  } else {
    warp.running.lanes &= ~lanes;
    warp.parked.push_back({target, lanes});
  }
}

// brx.idx: the targets are in `count` consecutive registers.
inline void branch_by_index(Warp& warp, const Instruction& instruction) {
  const Register& indices = warp.read(instruction, 0);
  const Register* targets = &warp.read(instruction, 1);
  for (int lane = 0; lane < LANES; lane++) {
    if (!has_lane(warp.active, lane)) continue;
    uint32_t index = indices[lane];
    if (index >= uint32_t(instruction.count)) fail("branch index %u is out of range", index);
    jump(warp, Mask(1) << lane, targets[index][lane]);
  }
}

// A call of __assertfail(message, file, line, ...), which is what tl.device_assert compiles to.
inline void fail_assertion(Warp& warp, const Instruction& instruction) {
  int lane = std::countr_zero(warp.active);
  auto text = [&](int operand) {
    std::span<uint8_t> variables = warp.memories->variables;
    Word offset = warp.read(instruction, operand)[lane] - warp.memories->variables_address;
    bool is_string = offset < variables.size() &&
                     memchr(&variables[offset], 0, variables.size() - offset);
    return is_string ? reinterpret_cast<const char*>(&variables[offset]) : "?";
  };
  uint32_t line = warp.read(instruction, 2)[lane];
  fail("device-side assertion failed: %s (%s:%u)", text(0), text(1), line);
}

constexpr NamedHandler HANDLERS[] = {
    {"bra", [](Warp& warp, const Instruction& branch) { jump(warp, warp.active, branch.offset); }},
    {"brx", branch_by_index},
    {"ret", [](Warp& warp, const Instruction&) { warp.running.lanes &= ~warp.active; }},
    {"trap", [](Warp&, const Instruction&) { fail("the kernel trapped"); }},
    {"assertfail", fail_assertion},
    {"bar", [](Warp& warp, const Instruction&) { warp.is_at_barrier = true; }},
    // Every access takes effect at once, so a fence has nothing left to order.
    {"fence", [](Warp&, const Instruction&) {}},
};

// The lanes that `lanes` must wait for before they can execute this instruction.
inline Mask missing_lanes(const Warp& warp, const Instruction& instruction, Mask lanes) {
  if (instruction.members == NO_REGISTER) return 0;
  const Register& members = warp.registers[instruction.members];
  Word needed = 0;
  for (Word lane = 0; lane < LANES; lane++) needed |= members[lane] & -(Word(lanes) >> lane & 1);
  return needed & ~lanes;
}

// Joins lanes that have met again, and runs those that are furthest behind, so that they catch up.
// Lanes that wait for others go last: the compiler may have put the others' code further down.
inline void choose_path(Warp& warp, const Instruction* code) {
  std::vector<Path>& paths = warp.parked;
  if (warp.running.lanes) paths.push_back(warp.running);
  for (size_t first = 0; first < paths.size(); first++) {
    for (size_t other = paths.size() - 1; other > first; other--) {
      if (paths[other].next != paths[first].next) continue;
      paths[first].lanes |= paths[other].lanes;
      paths.erase(paths.begin() + other);
    }
  }
  auto turn = [&](Path path) {
    return std::pair(missing_lanes(warp, code[path.next], path.lanes) != 0, path.next);
  };
  auto chosen = std::min_element(paths.begin(), paths.end(),
                                 [&](Path a, Path b) { return turn(a) < turn(b); });
  warp.running = *chosen;
  paths.erase(chosen);
}

// Where execution is, for the report of a fault.
struct Position {
  int32_t block[3];
  int32_t warp;
  int32_t instruction;
};

// Runs a warp until it is at a barrier or all its lanes have exited.
inline void run_warp(Warp& warp, const Instruction* code, int64_t& steps_left, Position& position) {
  warp.is_at_barrier = false;
  while (!warp.is_at_barrier) {
    if (!warp.parked.empty()) choose_path(warp, code);
    if (!warp.running.lanes) return;
    position.instruction = warp.running.next++;
    const Instruction& instruction = code[position.instruction];
    if (--steps_left < 0) fail("runaway loop: the block has used up its instructions");

    warp.active = warp.running.lanes;
    if (instruction.guard != NO_REGISTER) {
      Mask holds = lanes_where(warp.registers[instruction.guard]);
      warp.active &= instruction.is_negated ? ~holds : holds;
      if (!warp.active) continue;
    }
    if (Mask missing = missing_lanes(warp, instruction, warp.active)) {
      fail("divergent barrier or exchange: lanes %#010x never arrive", missing);
    }
    instruction.execute(warp, instruction);
  }
}

inline void run_block(std::span<Warp> warps, const Instruction* code, int64_t max_steps,
                      Position& position) {
  for (Warp& warp : warps) warp.running = {0, ALL_LANES};
  int64_t steps_left = max_steps;
  do {
    for (position.warp = 0; position.warp < int(warps.size()); position.warp++) {
      Warp& warp = warps[position.warp];
      run_warp(warp, code, steps_left, position);
      bool agrees = warp.is_at_barrier == warps[0].is_at_barrier &&
                    (!warp.is_at_barrier || warp.running.next == warps[0].running.next);
      if (!agrees) fail("divergent barrier: this warp and warp 0 do not reach the same one");
    }
  } while (warps[0].is_at_barrier);
}

}  // namespace control
