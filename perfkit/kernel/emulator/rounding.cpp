#include "rounding.h"

#include <math.h>

#include <algorithm>

namespace emulator {
namespace {

// `largest` is the largest finite number. The code after it is infinity, or NaN in E4M3, which has no infinity.
struct Layout { int bits, fraction_bits, least_exponent; uint32_t largest; };
constexpr Layout LAYOUTS[] = {
    {32, 23, -126, 0x7f7fffff}, {16, 10, -14, 0x7bff}, {16, 7, -126, 0x7f7f}, {8, 3, -6, 0x7e}, {8, 2, -14, 0x7b}};

}  // namespace

double round_to_integer(double number, Rounding rounding) {
  return rounding == rn ? rint(number) : rounding == rz ? trunc(number) : rounding == rd ? floor(number) : ceil(number);
}

uint32_t encode(double number, Format format, Rounding rounding, bool saturate) {
  auto [bits, fraction_bits, least_exponent, largest] = LAYOUTS[format];
  uint32_t sign_bit = 1u << (bits - 1), sign = signbit(number) ? sign_bit : 0;
  if (isnan(number)) return sign_bit - 1;
  if (isinf(number)) return sign | (largest + !saturate);
  int exponent = std::max(number ? ilogb(number) : least_exponent, least_exponent);
  // A fraction that rounds up to the next power of two carries into the exponent by itself.
  uint64_t code = uint64_t(exponent - least_exponent) << fraction_bits;
  code += uint64_t(fabs(round_to_integer(ldexp(number, fraction_bits - exponent), rounding)));
  bool stays_finite = saturate || rounding == rz || rounding == (sign ? ru : rd);
  return sign | std::min<uint64_t>(code, largest + !stays_finite);
}

float decode(uint32_t code, Format format) {
  auto [bits, fraction_bits, least_exponent, largest] = LAYOUTS[format];
  uint32_t sign_bit = 1u << (bits - 1), magnitude = code & (sign_bit - 1);
  float sign = code & sign_bit ? -1 : 1;
  if (magnitude > largest) return magnitude == largest + 1 && format != E4M3 ? sign * INFINITY : NAN;
  int steps = std::max(int(magnitude >> fraction_bits) - 1, 0);  // above the least exponent
  return sign * ldexpf(magnitude - (steps << fraction_bits), least_exponent + steps - fraction_bits);
}

}  // namespace emulator
