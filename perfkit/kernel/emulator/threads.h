// What an emulated kernel needs from the program that runs its threads.
#pragma once
#include <stdint.h>

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern bool reversed;  // threads and blocks run from the last to the first

void* dynamic_shared();
int lane();
void sync_block();
// Waits for the lanes of `mask`, and returns what each lane of the warp offered.
const uint64_t* sync_warp(unsigned mask, uint64_t offer);
[[noreturn]] void fail(const char* why);

void run_kernel(void** args);  // defined beside the kernel

}  // namespace emulator
