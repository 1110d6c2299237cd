// Checks and records a launch's accesses to global memory, which is the host's own memory.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "instruction.h"

enum Access { READ, WRITE };

using IsMapped = bool (*)(Word start, Word end);

class GlobalMemory {
 public:
  explicit GlobalMemory(IsMapped is_mapped) : is_mapped(is_mapped) {}

  // Faults unless these bytes are mapped, and records them. An access is aligned and has 16
  // bytes at most, so its bits are in one word of a bitmap.
  void touch(Word address, int size, Access access) {
    if (address / PAGE_BYTES != recent_number) turn_to(address / PAGE_BYTES);
    Word index = address % PAGE_BYTES / 64;
    Word bits = ((Word(1) << size) - 1) << address % 64;
    if (bits & ~recent->mapped[index]) ask_about(address, size, access);
    recent->touched[access][index] |= bits;
  }

  // `touch` for each address, which is quicker where they are all in one page that is mapped.
  template <size_t count>
  void touch_each(const Word (&addresses)[count], int size, Access access) {
    touch(addresses[0], size, access);
    Word differences = 0;
    for (Word address : addresses) differences |= address ^ addresses[0];
    if (differences >= PAGE_BYTES || !recent->is_all_mapped) {
      for (Word address : addresses) touch(address, size, access);
      return;
    }
    Word* touched = recent->touched[access];
    Word bits = (Word(1) << size) - 1;
    for (Word address : addresses) touched[address % PAGE_BYTES / 64] |= bits << address % 64;
  }

  // Records a longer run if it is already known to be mapped, and returns whether it was.
  bool touch_if_known(Word start, Word size, Access access) {
    Word begin = start % PAGE_BYTES;
    Word end = begin + size;
    if (end > PAGE_BYTES) return false;
    if (start / PAGE_BYTES != recent_number) turn_to(start / PAGE_BYTES);
    for (Word index = begin / 64; index * 64 < end; index++) {
      Word bits = ~Word(0);
      if (index == begin / 64) bits <<= begin % 64;
      if (index == end / 64) bits &= (Word(1) << end % 64) - 1;
      if (bits & ~recent->mapped[index]) return false;
      recent->touched[access][index] |= bits;
    }
    return true;
  }

  // The start and the end of each run of touched bytes, in ascending order.
  std::vector<Word> bounds(Access access) const {
    std::vector<Word> found;
    for (const auto& [number, page] : pages) {
      for (Word index = 0; index < PAGE_BYTES / 64; index++) {
        append_runs(found, number * PAGE_BYTES + index * 64, page.touched[access][index]);
      }
    }
    return found;
  }

  Word total_bytes[2] = {};  // By Access.

 private:
  static constexpr Word PAGE_BYTES = 32 << 10;

  // Bitmaps with one bit for each byte.
  struct Page {
    Word mapped[PAGE_BYTES / 64];  // What `is_mapped` has allowed so far.
    Word touched[2][PAGE_BYTES / 64];
    bool is_all_mapped;
  };

  [[gnu::noinline]] void turn_to(Word number) {
    recent = &pages[number];
    recent_number = number;
  }

  // `is_mapped` is Python, and costs as much as a thousand accesses. So this asks about the whole
  // page first, and narrows the question only near the edge of an allocation.
  [[gnu::noinline]] void ask_about(Word address, int size, Access access) {
    for (Word window = PAGE_BYTES; window >= 64; window /= 8) {
      Word start = address - address % window;
      if (start + window > start && is_mapped(start, start + window)) {
        std::fill_n(&recent->mapped[start % PAGE_BYTES / 64], window / 64, ~Word(0));
        recent->is_all_mapped = window == PAGE_BYTES;
        return;
      }
    }
    if (address + size < address || !is_mapped(address, address + size)) {
      fail("%s of %d bytes at unmapped address %#lx", access == READ ? "read" : "write", size,
           address);
    }
    recent->mapped[address % PAGE_BYTES / 64] |= ((Word(1) << size) - 1) << address % 64;
  }

  static void append_runs(std::vector<Word>& bounds, Word address, Word bits) {
    while (bits) {
      int first = std::countr_zero(bits);
      int end = first + std::countr_one(bits >> first);
      if (!bounds.empty() && bounds.back() == address + first) {
        bounds.back() = address + end;
      } else {
        bounds.push_back(address + first);
        bounds.push_back(address + end);
      }
      bits = end == 64 ? 0 : bits >> end << end;
    }
  }

  IsMapped is_mapped;
  std::map<Word, Page> pages;
  Page* recent = nullptr;
  Word recent_number = ~Word(0);
};
