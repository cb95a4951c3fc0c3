// Included before every kernel's source. It gives each compiler the same types and constants.
#pragma once

#ifdef __CUDACC_RTC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using uintptr_t = unsigned long long;
using uint = unsigned;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define DBL_MAX 1.7976931348623157e+308
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#else
#include "../emulator/cuda.h"
#endif

#include "perfkit_signature.cuh"
#include "perfkit.cuh"
