// Conversions between double and narrower numbers, in software, so that they need nothing of the compiler.
#pragma once
#include <stdint.h>

namespace emulator {

enum Rounding { rn, rz, rd, ru };  // as CUDA's functions end: to the nearest even, toward zero, down and up
enum Format { FLOAT, HALF, BFLOAT16, E4M3, E5M2 };

// The bits of `number` in a format. With `saturate`, what is too large becomes the largest finite number.
uint32_t encode(double number, Format format, Rounding rounding = rn, bool saturate = false);
float decode(uint32_t bits, Format format);
double round_to_integer(double number, Rounding rounding);

}  // namespace emulator
