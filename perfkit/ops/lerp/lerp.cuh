// The formula that every rung shares.
#pragma once

// From whichever end is nearer, as torch does: x + w * (y - x) alone does not give y at w = 1.
template <typename A> __device__ A interpolate(A x, A y, A weight, A complement) {
  return weight > A(-0.5) && weight < A(0.5) ? x + weight * (y - x) : y - (y - x) * complement;
}
