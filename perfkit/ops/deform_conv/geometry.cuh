// A deformable convolution's sizes, and where its samples fall. geometry.py packs the struct and defines:
//   KERNEL_H, KERNEL_W   the kernel's size; each of its places is a "tap"
//   GROUP                channels that share their offsets
//   MASKED               whether there is a mask
#pragma once

constexpr int TAPS = KERNEL_H * KERNEL_W;

// `base + index` in one instruction. Left to itself, the compiler works `base` out again at every use.
template <typename T> __device__ T* at(T* base, unsigned index) {
#ifdef __CUDA_ARCH__
  T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(int(sizeof(T))), "l"(base));
  __builtin_assume(__isGlobal(address));
  return address;
#else
  return reinterpret_cast<T*>(uintptr_t(base) + size_t(index) * sizeof(T));
#endif
}

struct Strides {
  long long image;
  unsigned channel, row, column;
};

struct Geometry {
  int images, channels, height, width, out_height, out_width;
  int stride[2], padding[2], dilation[2];
  Strides offset, mask;
  long long x_image;  // the strides of x, for the kernels that read it with its channels last
  unsigned x_group, x_pixel;

  __device__ unsigned area() const { return out_height * out_width; }
  __device__ int groups() const { return channels / GROUP; }
  __device__ bool holds(int y, int x) const { return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width); }
};

// What a kernel that samples and multiplies must also know. tensor_cores.py packs it.
struct Product {
  unsigned outs, terms;     // of one weight group
  unsigned channel, pixel;  // the output's strides
  long long image;
};

// A pixel of the output.
struct Pixel {
  int image, y, x;

  __device__ unsigned in_image(const Geometry& g) const { return y * g.out_width + x; }
  __device__ long long in_batch(const Geometry& g) const { return (long long)image * g.area() + in_image(g); }
  __device__ long long in(const Strides& s) const { return image * s.image + (y * s.row + x * s.column); }

  // Where a plain convolution would read.
  __device__ int top(const Geometry& g, unsigned tap) const {
    return y * g.stride[0] - g.padding[0] + int(tap / KERNEL_W) * g.dilation[0];
  }
  __device__ int left(const Geometry& g, unsigned tap) const {
    return x * g.stride[1] - g.padding[1] + int(tap % KERNEL_W) * g.dilation[1];
  }
};

// A coordinate, as the pixel at or before it and the distance from there.
template <typename Real> struct Split { int whole; Real fraction; };

// Huge and infinite values land outside any map. So does NaN, and its fraction stays NaN, so the output shows it.
template <typename Real> __device__ Split<Real> split(Real value) {
  Real bounded = min(max(value, Real(-0x1p30)), Real(0x1p30)), whole = floor(bounded);
  return {int(whole), value != value ? value : bounded - whole};
}

// A point between four pixels. Corner c is at (y + c / 2, x + c % 2).
template <typename Real> struct Sample {
  int y, x;
  Real down, right, mask;

  __device__ Real weight(int corner) const {
    return (corner / 2 ? down : Real(1) - down) * (corner % 2 ? right : Real(1) - right);
  }
};

// One pixel's offsets and mask. `read` and `place` are apart, so that other work can go between them.
template <typename Offset, typename Mask> struct Deformation {
  struct Raw { Offset y, x; Mask mask; };
  const Offset* offsets;
  const Mask* masks;
  Pixel pixel;

  __device__ Deformation(const Geometry& g, const Offset* offset, const Mask* mask, Pixel pixel)
      : offsets(offset + pixel.in(g.offset)), masks(MASKED ? mask + pixel.in(g.mask) : nullptr), pixel(pixel) {}

  __device__ Raw read(const Geometry& g, unsigned group, unsigned tap) const {
    unsigned point = group * TAPS + tap;
    return {__ldg(at(offsets, 2 * point * g.offset.channel)), __ldg(at(offsets, (2 * point + 1) * g.offset.channel)),
            MASKED ? __ldg(at(masks, point * g.mask.channel)) : Mask(1.0f)};
  }

  // The offset is split first, and the position added as an integer. Adding it as a float would round the
  // fraction, more the wider the map, and could put a sample on the wrong side of a pixel.
  template <typename Real> __device__ Sample<Real> place(const Geometry& g, unsigned tap, Raw raw) const {
    auto y = split(Real(pk::Acc<Offset>(raw.y))), x = split(Real(pk::Acc<Offset>(raw.x)));
    return {pixel.top(g, tap) + y.whole, pixel.left(g, tap) + x.whole, y.fraction, x.fraction,
            Real(pk::Acc<Mask>(raw.mask))};
  }
};

// `dots` are each corner's pixel times the sample's gradient, summed over channels. A null gradient is not wanted.
template <typename Real, typename Offset, typename Mask>
__device__ void write_point_grads(const Geometry& g, Pixel pixel, unsigned group, unsigned tap, Sample<Real> s,
                                  const Real* dots, Offset* grad_offset, Mask* grad_mask) {
  long long point = ((long long)pixel.image * g.groups() + group) * TAPS + tap;
  Real up = Real(1) - s.down, left = Real(1) - s.right;
  if (grad_offset) {
    Offset* pair = grad_offset + 2 * point * g.area() + pixel.in_image(g);
    pair[0] = Offset(s.mask * (left * (dots[2] - dots[0]) + s.right * (dots[3] - dots[1])));
    pair[g.area()] = Offset(s.mask * (up * (dots[1] - dots[0]) + s.down * (dots[3] - dots[2])));
  }
  if (grad_mask)
    grad_mask[point * g.area() + pixel.in_image(g)] =
        Mask(up * (left * dots[0] + s.right * dots[1]) + s.down * (left * dots[2] + s.right * dots[3]));
}
