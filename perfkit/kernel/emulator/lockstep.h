// Puts the lanes of a warp back in lockstep, since the emulator runs them one at a time.
//
// Each lane queues what it does. Of the lanes' next events, the earliest in the code goes first, and a lane that jumps
// back waits for the end of its loop. So lanes part at a branch and rejoin after it, and those that go together are in
// the same turn of every loop.
#pragma once
#include <vector>

#include "requests.h"
#include "sites.h"

namespace emulator {

struct Event {
  enum Kind : uint8_t { STEP, GLOBAL, SHARED };  // a step is the start of a basic block
  uintptr_t address;
  int site;
  Kind kind;
  uint8_t bytes;
  uint8_t vector_bytes;  // the size of the float4 or its like that this may be a member of, or 0
  bool write : 1, jumped_back : 1;

  bool matches(const Event& other) const {
    return site == other.site && kind == other.kind && bytes == other.bytes && jumped_back == other.jumped_back;
  }
};

class Lockstep {
 public:
  explicit Lockstep(const Sites& sites) : sites(sites) {}

  void begin_block(int threads) {
    lanes.resize(threads);
    for (Lane& lane : lanes) lane.stopped = lane.done = false, lane.last_site = 0;
  }

  // A thread has come to a barrier, or is `done`.
  void stop(int thread, bool done) { lanes[thread].stopped = true, lanes[thread].done = done; }

  void pass_barrier() {
    for (Lane& lane : lanes) lane.stopped = lane.done;
  }

  int lanes_beside(int thread) const { return std::min<int>(32, lanes.size() - thread / 32 * 32); }

  // Whether a thread that comes to `site` starts another turn of a loop.
  bool jumps_back(int thread, int site) const { return !sites.before(lanes[thread].last_site, site); }

  void add(int thread, const Event& event) {
    Lane& lane = lanes[thread];
    if (size_t(event.site) >= loop_ends.size()) loop_ends.resize(event.site + 1);
    int& loop_end = loop_ends[event.site];
    if (event.jumped_back && sites.before(loop_end, lane.last_site)) loop_end = lane.last_site;
    lane.last_site = event.site, lane.added++;
    lane.queue.push_back(event);
  }

  // True once for each batch of a thread's events, so that it can let the other lanes catch up.
  bool ends_batch(int thread) {
    if (lanes[thread].added < BATCH) return false;
    lanes[thread].added = 0;
    return true;
  }

  // Calls `run(event, request)` for each instruction of this thread's warp, as long as every lane's next one is known.
  template <typename Run> void replay(int thread, Run run) {
    Lane* warp = &lanes[thread / 32 * 32];
    int count = lanes_beside(thread);
    bool forced = lanes[thread].queue.size() >= MOST_QUEUED;
    while (const Event* event = earliest(warp, count, forced)) {
      Request request;
      request.bytes = event->bytes;
      for (int lane = 0; lane < count; lane++) {
        const Event* own = warp[lane].next();
        if (!own || !own->matches(*event)) continue;
        request.lanes |= 1u << lane, request.addresses[lane] = own->address;
        warp[lane].replayed++;
      }
      run(*event, request);
    }
    for (Lane* lane = warp; lane < warp + count; lane++) {
      lane->queue.erase(lane->queue.begin(), lane->queue.begin() + lane->replayed);
      lane->replayed = 0;
    }
  }

 private:
  // To bound the memory, a lane with MOST_QUEUED events no longer waits for lanes that are held up in a shuffle.
  static constexpr size_t BATCH = 1 << 11, MOST_QUEUED = 1 << 18;

  struct Lane {
    std::vector<Event> queue;
    size_t replayed = 0, added = 0;
    int last_site = 0;
    bool stopped = false, done = false;
    const Event* next() const { return replayed < queue.size() ? &queue[replayed] : nullptr; }
  };

  const Sites& sites;
  std::vector<Lane> lanes;
  std::vector<int> loop_ends;  // for each site, the last one in the code that has jumped back to it

  bool goes_first(const Event& a, const Event& b) const {
    int at = a.jumped_back ? loop_ends[a.site] : a.site, other_at = b.jumped_back ? loop_ends[b.site] : b.site;
    return at == other_at ? a.jumped_back < b.jumped_back : sites.before(at, other_at);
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
};

}  // namespace emulator
