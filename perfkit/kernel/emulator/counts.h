// Counts by source line what a GPU's warps would do, and writes the report that counts.py reads.
#pragma once
#include <stdio.h>

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "lockstep.h"
#include "threads.h"

namespace emulator {

class Counts {
 public:
  // Code in `own_folder` is perfkit's, and counts towards the line that calls it.
  Counts(const Sites& sites, const char* own_folder) : sites(sites), own_folder(own_folder), warps(sites) {}

  void begin_block(int threads) {
    warps.begin_block(threads);
    for (auto& [place, line] : lines) line.on_shared_address.clear();
  }

  // The branches in a library's header stand for single instructions, so their steps are left out.
  void step(int thread, int site) {
    if (!known(site).in_users_code) return;
    if (warps.jumps_back(thread, site) && warps.ends_batch(thread)) replay(thread), let_lanes_catch_up();
    add_step(thread, site);
  }

  // Unless one instruction can move the bytes `whole`, the compiler does not say how they are aligned.
  void access(int thread, Event event, long bytes, bool whole) {
    event.bytes = whole ? bytes : bytes > 16 && bytes % 16 == 0 ? 16 : 4;
    while ((bytes | event.address) & (event.bytes - 1)) event.bytes /= 2;
    if (!whole) event.vector_bytes = 0;
    event.jumped_back = warps.jumps_back(thread, event.site);
    for (; bytes > 0; bytes -= event.bytes, event.address += event.bytes, event.jumped_back = false)
      warps.add(thread, event);
  }

  void atomic(int thread, int site, const void* address, bool shared) {
    add_step(thread, site);
    Line& line = *known(site).line;
    long here = ++(shared ? line.on_shared_address : line.on_global_address)[address];
    line.atomics++, line.shared_atomics += shared;
    line.most_on_one_address = std::max(line.most_on_one_address, here);
  }

  void stop(int thread, bool done) { warps.stop(thread, done), replay(thread); }
  void pass_barrier() { warps.pass_barrier(); }

  // A row for each line: the line's number, its counts in the order of `LineCounts`, and its file.
  void report(FILE* file) const {
    for (auto& [place, l] : lines) {
      fprintf(file, "%d", place.second);
      for (long count : {l.global.requests, l.global.paid, l.global.fewest, l.shared.requests, l.shared.paid,
                         l.shared.fewest, l.atomics, l.most_on_one_address, l.shared_atomics, l.warp_steps,
                         l.lane_steps, l.possible_lane_steps})
        fprintf(file, " %ld", count);
      fprintf(file, "\t%s\n", place.first.c_str());
    }
  }

 private:
  struct Traffic {
    long requests = 0, paid = 0, fewest = 0;
    void add(Cost cost) { requests++, paid += cost.paid, fewest += cost.fewest; }
  };

  struct Line {
    Traffic global, shared;
    long atomics = 0, most_on_one_address = 0, shared_atomics = 0;
    long warp_steps = 0, lane_steps = 0, possible_lane_steps = 0;
    std::unordered_map<const void*, long> on_global_address, on_shared_address;
  };

  struct Known {
    Line* line = nullptr;  // the innermost of the user's
    bool in_users_code = false;
  };

  // The members of one vector that a run of code without branches loads, or stores. A GPU moves them together.
  struct Members { Event first; Request vector; unsigned used_bytes; };

  const Sites& sites;
  std::string own_folder;
  Lockstep warps;
  std::vector<Known> by_site;
  std::map<std::pair<std::string, int>, Line> lines;
  std::vector<Members> gathered;

  bool is_users(const Frame& frame) const {
    const char* probe = "/perfkit-source/the launch";  // source.py's name for the lines after the user's
    for (const char* part : {own_folder.c_str(), probe, "<stdin>", "/usr/include/", "/usr/lib/", "/include/c++/"})
      if (frame.file.find(part) != std::string::npos) return false;
    return frame.line > 0;
  }

  Known& known(int site) {
    if (size_t(site) >= by_site.size()) by_site.resize(site + 1);
    if (!by_site[site].line) look_up(site);
    return by_site[site];
  }

  void look_up(int site) {
    std::vector<Frame> frames = sites.frames(site);
    auto users = std::find_if(frames.begin(), frames.end(), [&](const Frame& frame) { return is_users(frame); });
    if (users == frames.end())
      by_site[site] = {&lines[{"", 0}], false};
    else
      by_site[site] = {&lines[{users->file, users->line}], users == frames.begin()};
  }

  void add_step(int thread, int site) {
    warps.add(thread, {0, site, Event::STEP, 0, 0, false, warps.jumps_back(thread, site)});
  }

  void replay(int thread) {
    const Line* last_line = nullptr;
    unsigned last_lanes = 0;
    warps.replay(thread, [&](const Event& event, const Request& request) {
      bool straight_on = request.lanes == last_lanes && !event.jumped_back;
      if (!straight_on) count_gathered();
      last_lanes = request.lanes;
      if (event.kind != Event::STEP) gather(event, request);
      // A warp takes a step when it comes to another line, or its lanes change, or it jumps back. Counting each basic
      // block would also count those that come of the sanitizer's checks and of inlined calls.
      Line& line = *known(event.site).line;
      if (straight_on && &line == last_line) return;
      last_line = &line;
      line.warp_steps++, line.lane_steps += __builtin_popcount(request.lanes);
      line.possible_lane_steps += warps.lanes_beside(thread);
    });
    count_gathered();
  }

  void count(const Event& event, const Request& request) {
    Line& line = *known(event.site).line;
    event.kind == Event::SHARED ? line.shared.add(request.wavefronts()) : line.global.add(request.sectors());
  }

  void gather(const Event& event, const Request& request) {
    if (event.bytes >= event.vector_bytes) return count(event, request);
    int offset = event.address % event.vector_bytes;
    Request vector = request.moved(-offset, event.vector_bytes);
    if (!vector.is_aligned()) return count(event, request);
    auto same = [&](const Members& members) { return members.first.write == event.write && members.vector == vector; };
    auto found = std::find_if(gathered.begin(), gathered.end(), same);
    if (found == gathered.end()) found = gathered.insert(found, {event, vector, 0});
    found->used_bytes |= ((1u << event.bytes) - 1) << offset;
  }

  void count_gathered() {
    for (auto& [first, vector, used_bytes] : gathered) count_used(first, vector, used_bytes);
    gathered.clear();
  }

  // Counts the widest aligned pieces of a vector that are used in full.
  void count_used(const Event& event, const Request& piece, unsigned used_bytes) {
    unsigned all = (1u << piece.bytes) - 1, half = piece.bytes / 2;
    if ((used_bytes & all) == all) return count(event, piece);
    if (!(used_bytes & all)) return;
    count_used(event, piece.moved(0, half), used_bytes);
    count_used(event, piece.moved(half, half), used_bytes >> half);
  }
};

}  // namespace emulator
