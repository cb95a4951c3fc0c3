// Counts by source line what a GPU's warps would do, and writes the report that counts.py reads.
//
// The emulator runs one lane at a time, so each lane queues what it does, and the warp then replays its queues in
// lockstep. The lanes that are earliest in the code go first, and those that jump back wait for the end of their loop.
// So lanes part at a branch and rejoin after it, and a request holds only lanes in the same turn of every loop.
#pragma once
#include <stdio.h>

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "requests.h"
#include "sites.h"
#include "threads.h"

namespace emulator {

class Counts {
 public:
  // Code in `own_folder` is perfkit's, and counts towards the line that calls it.
  Counts(const Sites& sites, const char* own_folder) : sites(sites), own_folder(own_folder) {}

  void begin_block(int threads) {
    lanes.resize(threads);
    for (Lane& lane : lanes) lane.stopped = lane.done = false, lane.last_site = 0;
    for (auto& [place, line] : lines) line.on_shared_address.clear();
  }

  // A thread enters a basic block. The branches in a header stand for single instructions, so they are left out.
  void step(int thread, int site) {
    if (known(site).in_users_code) add(thread, {0, site, 0, STEP, false});
  }

  void access(int thread, int site, const void* address, long bytes, bool shared, bool whole) {
    // The compiler does not say how a struct is aligned, unless that lets one instruction move it `whole`.
    long width = whole ? bytes : bytes > 16 && bytes % 16 == 0 ? 16 : 4;
    while ((bytes | uintptr_t(address)) & (width - 1)) width /= 2;
    for (long at = 0; at < bytes; at += width)
      add(thread, {uintptr_t(address) + at, site, uint8_t(width), shared ? SHARED : GLOBAL, false}, at > 0);
  }

  void atomic(int site, const void* address, bool shared) {
    Line& line = *known(site).line;
    long here = ++(shared ? line.on_shared_address : line.on_global_address)[address];
    line.atomics++, line.shared_atomics += shared;
    line.most_on_one_address = std::max(line.most_on_one_address, here);
  }

  // A thread has come to a barrier, or is `done`.
  void stop(int thread, bool done) {
    lanes[thread].stopped = true, lanes[thread].done = done;
    replay(thread);
  }

  void pass_barrier() {
    for (Lane& lane : lanes) lane.stopped = lane.done;
  }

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
  // A lane lets the others catch up after each BATCH of events. At MOST_QUEUED, it is replayed without them.
  static constexpr size_t BATCH = 1 << 11, MOST_QUEUED = 1 << 18;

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
    int loop_end = 0;  // the last site that has jumped back to this one
  };

  enum Kind : uint8_t { STEP, GLOBAL, SHARED };
  struct Event { uintptr_t address; int site; uint8_t bytes; Kind kind; bool jumped_back; };

  struct Lane {
    std::vector<Event> queue;
    size_t replayed = 0, added = 0;
    int last_site = 0;
    bool stopped = false, done = false;
    const Event* next() const { return replayed < queue.size() ? &queue[replayed] : nullptr; }
  };

  const Sites& sites;
  std::string own_folder;
  std::vector<Lane> lanes;
  std::vector<Known> by_site;
  std::map<std::pair<std::string, int>, Line> lines;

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

  void add(int thread, Event event, bool same_instruction = false) {
    Lane& lane = lanes[thread];
    int& loop_end = known(event.site).loop_end;
    event.jumped_back = !same_instruction && !sites.before(lane.last_site, event.site);
    if (event.jumped_back && sites.before(loop_end, lane.last_site)) loop_end = lane.last_site;
    lane.last_site = event.site;
    if (event.jumped_back && lane.added >= BATCH) {
      lane.added = 0;
      replay(thread, lane.queue.size() >= MOST_QUEUED);
      let_lanes_catch_up();
    }
    lane.queue.push_back(event), lane.added++;
  }

  bool goes_first(const Event& a, const Event& b) const {
    int at = a.jumped_back ? by_site[a.site].loop_end : a.site;
    int other_at = b.jumped_back ? by_site[b.site].loop_end : b.site;
    return at == other_at ? a.jumped_back < b.jumped_back : sites.before(at, other_at);
  }

  // Replays this thread's warp for as long as it is known what each lane does next, or to the end if `forced`.
  void replay(int thread, bool forced = false) {
    int first = thread / 32 * 32, count = std::min<int>(32, lanes.size() - first);
    Lane* warp = &lanes[first];
    while (const Event* event = earliest(warp, count, forced)) run_together(warp, count, *event);
    for (Lane* lane = warp; lane < warp + count; lane++) {
      if (!lane->replayed) continue;
      lane->queue.erase(lane->queue.begin(), lane->queue.begin() + lane->replayed);
      lane->replayed = 0;
    }
  }

  const Event* earliest(const Lane* warp, int count, bool forced) const {
    const Event* found = nullptr;
    for (int lane = count - 1; lane >= 0; lane--) {
      const Event* event = warp[lane].next();
      if (!event && !warp[lane].stopped && !forced) return nullptr;
      if (event && (!found || goes_first(*event, *found))) found = event;
    }
    return found;
  }

  void run_together(Lane* warp, int count, Event event) {
    Request request;
    request.bytes = event.bytes;
    for (int lane = 0; lane < count; lane++) {
      const Event* own = warp[lane].next();
      if (!own || own->site != event.site || own->jumped_back != event.jumped_back) continue;
      if (own->kind != event.kind || own->bytes != event.bytes) continue;
      request.lanes |= 1u << lane, request.addresses[lane] = own->address;
      warp[lane].replayed++;
    }
    Line& line = *by_site[event.site].line;
    if (event.kind == GLOBAL) line.global.add(request.sectors());
    if (event.kind == SHARED) line.shared.add(request.wavefronts());
    if (event.kind != STEP) return;
    line.warp_steps++, line.lane_steps += __builtin_popcount(request.lanes), line.possible_lane_steps += count;
  }
};

}  // namespace emulator
