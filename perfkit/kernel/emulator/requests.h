// What one warp-wide load or store costs.
#pragma once
#include <stdint.h>

#include <algorithm>

namespace emulator {

constexpr long SECTOR = 32, BANKS = 32, BANK_BYTES = 4;

struct Cost { long paid = 0, fewest = 0; };

struct Request {
  unsigned lanes = 0;  // a bit for each one that takes part
  int bytes = 0;       // for each lane: 1, 2, 4, 8 or 16
  uintptr_t addresses[32] = {};  // 0 for the other lanes

  Cost sectors() const {
    uintptr_t found[32];
    long items = distinct(0, 32, bytes, found);
    return {distinct(0, 32, SECTOR, found), (items * bytes + SECTOR - 1) / SECTOR};
  }

  // Shared memory serves a whole warp at a time, or half of one for 8 bytes, or a quarter for 16. Twice as many lanes
  // go together if they want the same addresses in pairs. Each such group takes as many wavefronts as it has distinct
  // words in its fullest bank. A wide item fills neighbouring banks alike, so it counts as one word of a wide bank.
  Cost wavefronts() const {
    long word = std::max<long>(bytes, BANK_BYTES), banks = BANKS * BANK_BYTES / word;
    int together = banks < 32 && (in_pairs(1) || in_pairs(2)) ? 2 * banks : banks;
    Cost cost;
    for (int first = 0; first < 32; first += together) {
      uintptr_t words[32];
      int in_bank[BANKS] = {}, count = distinct(first, first + together, word, words);
      for (int i = 0; i < count; i++) in_bank[words[i] & (banks - 1)]++;
      cost.paid += *std::max_element(in_bank, in_bank + banks), cost.fewest += count > 0;
    }
    return cost;
  }

  Request moved(long offset, int new_bytes) const {
    Request request = {lanes, new_bytes, {}};
    for (int lane = 0; lane < 32; lane++)
      if (has(lane)) request.addresses[lane] = addresses[lane] + offset;
    return request;
  }

  bool is_aligned() const {
    return std::all_of(addresses, addresses + 32, [&](uintptr_t address) { return address % bytes == 0; });
  }

  bool operator==(const Request& other) const {
    return bytes == other.bytes && std::equal(addresses, addresses + 32, other.addresses);
  }

 private:
  bool has(int lane) const { return lanes >> lane & 1; }

  // Lists the aligned pieces of `size` bytes that these lanes touch, and returns how many there are.
  int distinct(int first, int end, long size, uintptr_t* pieces) const {
    int count = 0, shift = __builtin_ctzl(size);
    for (int lane = first; lane < end; lane++)
      if (has(lane)) pieces[count++] = addresses[lane] >> shift;
    std::sort(pieces, pieces + count);
    return std::unique(pieces, pieces + count) - pieces;
  }

  bool in_pairs(int apart) const {
    for (int lane = 0; lane < 32; lane++)
      if (has(lane) && has(lane ^ apart) && addresses[lane] != addresses[lane ^ apart]) return false;
    return true;
  }
};

}  // namespace emulator
