// The macros of torch's headers that stand in or around kernels.
#pragma once

#define C10_DEVICE __device__
#define C10_HOST
#define C10_HOST_DEVICE __device__
#define C10_ALWAYS_INLINE inline
#define C10_RESTRICT __restrict__
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
#define C10_WARP_SIZE 32
#define CUDA_KERNEL_ASSERT(fact) assert(fact)
#define CUDA_KERNEL_LOOP_TYPE(i, count, Index) \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += Index(blockDim.x) * gridDim.x)
#define CUDA_KERNEL_LOOP(i, count) CUDA_KERNEL_LOOP_TYPE(i, count, int)
