// What threads.cpp tells a watcher, which is watch.cpp's if that is linked in, and otherwise does nothing.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace emulator {

struct Watcher {
  virtual char* allocate(size_t bytes, bool shared);  // for a tensor, or for shared memory
  virtual void declare_shared(const char* name, char* data, size_t bytes, size_t item_bytes) {}
  virtual void begin_block(uint64_t block, int threads) {}
  virtual void enter(int thread) {}
  virtual void end_thread() {}
  virtual void begin_atomic(const void* address) {}
  virtual void take_member(const void* item, size_t alignment) {}
  virtual void reach_barrier() {}
  virtual void pass_barrier() {}  // once, when the whole block has reached it
  virtual void join_warp() {}     // a shuffle, a vote or __syncwarp
  virtual void take_from_absent_lane() {}
  virtual void end_block() {}
  virtual void end_launch() {}
};

Watcher& watcher();

}  // namespace emulator
