// Coordinates, sums and atomics in float32, whatever the tensors hold. The fraction comes from the offset alone.
// That mends the accuracy, and float32 atomics are a single instruction.
#include "geometry.cuh"

template <typename Real, typename T>
__device__ Sample<Real> locate(const Geometry& g, Deformation<T, T> deformation, int group, int tap) {
  return deformation.template place<Real>(g, tap, deformation.read(g, group, tap));
}

#include "direct.cuh"
