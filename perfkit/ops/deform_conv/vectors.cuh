// With x's channels last, a sample is four runs of memory, and a thread takes a vector of each.
//   WIDTH  channels in a vector          LANES  threads that share a sample
//   RUN    channels that share both their offsets and their weight group
// A pixel's columns are laid out [channel / RUN, tap, channel % RUN].
#pragma once
#include "geometry.cuh"

template <typename T> using Vector = pk::Vec<T, WIDTH>;

// The i-th pixel, going down strips of the map. Any run of pixels is then a patch, whose samples share the L1 cache.
__device__ inline Pixel nth_pixel(const Geometry& g, unsigned i, unsigned strip) {
  unsigned image = i / g.area(), rest = i - image * g.area();
  unsigned left = rest / g.out_height / strip * strip, width = min(strip, g.out_width - left);
  rest -= left * g.out_height;
  return {int(image), int(rest / width), int(left + rest % width)};
}

__device__ inline unsigned in_map(const Geometry& g, unsigned channel) {
  return channel / GROUP * g.x_group + channel % GROUP;
}

__device__ inline unsigned in_columns(unsigned channel, unsigned tap) {
  return (channel / RUN * TAPS + tap) * RUN + channel % RUN;
}

// A corner's pixel in its image. It means nothing for one that is outside.
template <typename Real> __device__ unsigned corner_pixel(const Geometry& g, const Sample<Real>& s, int corner) {
  return (unsigned(s.y) + corner / 2) * g.width + s.x + corner % 2;
}

template <typename Real> __device__ unsigned corners_inside(const Geometry& g, const Sample<Real>& s) {
  unsigned inside = 0;
#pragma unroll
  for (int c = 0; c < 4; c++) inside |= g.holds(s.y + c / 2, s.x + c % 2) << c;
  return inside;
}

template <typename Real> __device__ pk::Vec<Real, 4> masked_weights(const Sample<Real>& s) {
  return {s.weight(0) * s.mask, s.weight(1) * s.mask, s.weight(2) * s.mask, s.weight(3) * s.mask};
}

// Raw words, so that nothing waits for the load until its values are used.
template <typename T> struct Loaded {
  typename pk::Word<sizeof(Vector<T>)>::type word = {};

  __device__ void load(const T* address) { word = __ldg(reinterpret_cast<const decltype(word)*>(address)); }

  __device__ Vector<pk::Acc<T>> values() const {
    Vector<T> narrow;
    memcpy(&narrow, &word, sizeof word);
    Vector<pk::Acc<T>> wide;
#pragma unroll
    for (int e = 0; e < WIDTH; e++) wide.at[e] = pk::Acc<T>(narrow.at[e]);
    return wide;
  }
};

// Not through the read-only cache, which must not hold what its kernel writes.
template <typename T> __device__ Loaded<T> load_to_overwrite(const T* address) {
  return {*reinterpret_cast<const decltype(Loaded<T>::word)*>(address)};
}

template <typename T> __device__ Vector<T> narrowed(const Vector<pk::Acc<T>>& wide) {
  Vector<T> narrow;
#pragma unroll
  for (int e = 0; e < WIDTH; e++) narrow.at[e] = T(wide.at[e]);
  return narrow;
}

// What a corner outside the map reads. That takes fewer instructions than to skip the load and clear its registers.
__device__ uint4 zeros[128];

template <typename T> __device__ const T* or_zeros(bool inside, const T* address) {
  return inside ? address : reinterpret_cast<const T*>(zeros);
}

// COUNT vectors of channels, a whole row of LANES apart, at a sample's four corners. Zeros are outside the map.
template <typename T, int COUNT = 1> struct Corners {
  using Acc = pk::Acc<T>;
  Loaded<T> loaded[COUNT][4];

  // `first` is where the upper left corner's first channel is in `x`, and bit c of `inside` is for corner c.
  __device__ void load(const Geometry& g, const T* x, unsigned first, unsigned inside) {
#pragma unroll
    for (int c = 0; c < 4; c++) {
      const T* corner = or_zeros(inside >> c & 1, at(x, first + (c / 2 * g.width + c % 2) * g.x_pixel));
#pragma unroll
      for (int p = 0; p < COUNT; p++) loaded[p][c].load(corner + p * LANES * WIDTH);
    }
  }

  __device__ void load(const Geometry& g, const T* image, unsigned channel, const Sample<Acc>& s) {
    load(g, image, corner_pixel(g, s, 0) * g.x_pixel + in_map(g, channel), corners_inside(g, s));
  }

  __device__ Vector<T> blend(int piece, const pk::Vec<Acc, 4>& weights) const {
    Vector<Acc> sum;
#pragma unroll
    for (int c = 0; c < 4; c++) {
      Vector<Acc> values = loaded[piece][c].values();
#pragma unroll
      for (int e = 0; e < WIDTH; e++)
        sum.at[e] = c ? sum.at[e] + weights.at[c] * values.at[e] : weights.at[c] * values.at[e];
    }
    return narrowed<T>(sum);
  }
};

// Hopper adds four floats with one instruction.
template <typename Acc, int COUNT> __device__ void add_atomically(Acc* address, const pk::Vec<Acc, COUNT>& terms) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(Acc) == 4 && COUNT == 4) {
    const float* t = reinterpret_cast<const float*>(&terms);
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(address), "f"(t[0]), "f"(t[1]), "f"(t[2]), "f"(t[3]));
    return;
  }
#endif
#pragma unroll
  for (int e = 0; e < COUNT; e++) atomicAdd(address + e, terms.at[e]);
}

// The input's gradient is summed in [image, group, pixel, channel % GROUP].
template <typename Acc> __device__ Acc* plane_of(Acc* grad_x, const Geometry& g, int image, unsigned group) {
  return grad_x + ((long long)image * g.groups() + group) * g.height * g.width * GROUP;
}
