// Places in a kernel's code. A site is an address together with the chain of calls that led to it.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <string>
#include <unordered_map>
#include <vector>

extern "C" void __sanitizer_symbolize_pc(void* pc, const char* format, char* text, size_t size);

namespace emulator {

struct Frame { std::string file; int line; };

class Sites {
 public:
  // Site 0 is the start of a thread.
  int number(int caller, void* pc) {
    int& recent = recents[(uintptr_t(pc) + 61u * caller) % RECENTS];
    if (sites[recent].pc == pc && sites[recent].caller == caller) return recent;
    auto [found, added] = sites[caller].inner.try_emplace(pc, sites.size());
    recent = found->second;
    if (added) sites.push_back({caller, sites[caller].depth + 1, pc, {}});
    return recent;
  }

  int caller(int site) const { return sites[site].caller; }

  // Whether `a` would come before `b` if every call were inlined. Unoptimized code is in the order of its source.
  bool before(int a, int b) const {
    bool shallower = sites[a].depth < sites[b].depth;
    while (sites[a].depth > sites[b].depth) a = caller(a);
    while (sites[b].depth > sites[a].depth) b = caller(b);
    if (a == b) return shallower;
    while (caller(a) != caller(b)) a = caller(a), b = caller(b);
    return sites[a].pc < sites[b].pc;
  }

  // The lines of the whole chain, from the innermost.
  std::vector<Frame> frames(int site) const {
    std::vector<Frame> found;
    for (; site; site = caller(site)) {
      char text[8192] = "";  // several where calls were inlined, each ended by a zero
      __sanitizer_symbolize_pc(sites[site].pc, "%l %s", text, sizeof text - 2);
      for (char* frame = text; size_t length = strlen(frame); frame += length + 1)
        if (char* space = strchr(frame, ' ')) found.push_back({space + 1, atoi(frame)});
    }
    return found;
  }

 private:
  struct Site { int caller, depth; void* pc; std::unordered_map<void*, int> inner; };
  static constexpr int RECENTS = 1 << 14;
  std::vector<Site> sites{{0, 0, nullptr, {}}};
  int recents[RECENTS] = {};
};

}  // namespace emulator
