// What an emulated kernel needs from the program that runs its threads.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern bool reversed;  // threads and blocks run from the last to the first

extern int atomics_open;
extern bool fenced;  // a thread has called __threadfence, so blocks may be talking to each other on purpose

// What is read and written while one of these lives is one atomic update.
struct Atomic {
  Atomic() { atomics_open++; }
  ~Atomic() { atomics_open--; }
};

constexpr uint64_t NO_OFFER = ~0ull;  // NaN in every float type

void* dynamic_shared();
bool declare_shared(const char* name, void* data, size_t bytes, size_t item_bytes);
int lane();
void sync_block();
// Waits for the lanes of `mask`, and returns what each lane of the warp offered.
const uint64_t* sync_warp(unsigned mask, uint64_t offer);
void take_from_absent_lane();
[[noreturn]] void fail(const char* why);

void run_kernel(void** args);  // defined beside the kernel

}  // namespace emulator
