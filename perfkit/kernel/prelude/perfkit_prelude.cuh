// Included before every kernel's source. It gives NVRTC, nvcc and the emulator the same types and constants.
#pragma once

#if defined(__CUDACC_RTC__)
#include "perfkit_nvrtc.cuh"
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <float.h>
#include <limits.h>
#include <stdint.h>
#else
#include "../emulator/cuda.h"
#endif

#include "perfkit.cuh"
#include "perfkit_signature.cuh"
