// The float32 code with its type changed: coordinates, sums and atomics are all in the tensors' own precision.
// In float16 a position past 256 is a multiple of 1/4, and an atomic on one half is a compare-and-swap loop.
#include "geometry.cuh"

template <typename Real, typename T>
__device__ Sample<Real> locate(const Geometry& g, Deformation<T, T> deformation, int group, int tap) {
  auto raw = deformation.read(g, group, tap);
  Real y = Real(deformation.pixel.top(g, tap)) + raw.y, x = Real(deformation.pixel.left(g, tap)) + raw.x;
  auto row = split(pk::Acc<T>(y)), column = split(pk::Acc<T>(x));
  return {row.whole, column.whole, Real(row.fraction), Real(column.fraction), raw.mask};
}

#include "direct.cuh"
