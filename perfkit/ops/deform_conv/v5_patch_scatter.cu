// The backward pass on Hopper. v4 reads the columns' gradients that cuBLAS wrote, and spends twelve multiply-adds on
// each. Here a block makes its own in shared memory, and sorts its samples by the patch of 4 × 4 pixels that holds
// their corners. The weights of 16 samples in one patch are a matrix S[sample, pixel]. With the patch X[pixel, channel]
// and the samples' gradients G[sample, channel], tensor cores then do all three jobs:
//   the columns are S · X,   the patch's gradient is Sᵀ · G,   and the offsets' gradients come from G · Xᵀ.
// Neighbouring patches share a row or a column of pixels, so each has 3 × 3 cells.
//   TILE_TAPS  the most that a block takes      OUTS  of a weight group      PERMUTED  see Patch::leave
#include "sorting.cuh"
#include "vectors.cuh"
#include "wgmma.cuh"

constexpr int PIXELS = 64, SAMPLES = PIXELS * TILE_TAPS, WARPS = THREADS / 32;
constexpr int ROWS = THREADS / PIXELS, EACH = (TILE_TAPS + ROWS - 1) / ROWS;  // a thread sorts EACH taps of a pixel
constexpr int SLAB = 64, SPAN = LANES * WIDTH;  // channels of one walk, and of one load by four lanes
constexpr unsigned OUTSIDE = 0xfffffff;         // a patch that has no pixel in the map
static_assert(LANES == 4 && WIDTH == 8 && RUN % SLAB == 0 && OUTS % 32 == 0);

template <typename T> constexpr bool SMALL_RANGE = false;
template <> constexpr bool SMALL_RANGE<__half> = true;

// A lane's channels of one pixel or sample: two vectors, a SPAN apart, or eight words of two channels.
union Words {
  uint4 vectors[2];
  unsigned at[8];
};

struct alignas(16) Point {
  float down, right, mask;
  unsigned column;  // in its image, in runs
};

// A sample's number is tap × PIXELS + pixel.
struct Sorted {
  uint4 grads[SAMPLES][SLAB / WIDTH];  // G; see `vector`
  uint4 upstream[OUTS / WIDTH][PIXELS];
  pk::Vec<float, 4> dots[SAMPLES];
  Point points[SAMPLES];
  unsigned cells[SAMPLES];        // in sorted order: the patch's row and column in 14 bits each, then the cell's in 2
  unsigned short order[SAMPLES];  // the samples' numbers, in sorted order
  int bins[THREADS + 1], warps[WARPS], starts[WARPS + 1], exponent;

  // Vectors change places by the sample's low bits, so that neighbouring samples' do not meet in a bank.
  __device__ uint4& vector(unsigned sample, unsigned index) { return grads[sample][index ^ sample % 8]; }
};

// G = upstream · weights, a tap at a time by each warpgroup. `weights` are operands: [tap, out / 16, thread].
template <typename T> __device__ void make_grads(Sorted& sorted, const uint4* weights, int taps) {
  unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  Descriptor upstream = {sorted.upstream[0], PIXELS};
#pragma unroll 1
  for (int tap = __shfl_sync(0xffffffff, threadIdx.x / 128, 0); tap < taps; tap += THREADS / 128) {
    uint4 factors[OUTS / 16];
#pragma unroll
    for (int k = 0; k < OUTS / 16; k++) factors[k] = __ldg(weights + (tap * OUTS / 16 + k) * 128 + threadIdx.x % 128);
    Sums sums = {};
#pragma unroll
    for (int k = 0; k < OUTS / 16; k++) pin(factors[k]);
    pin(sums), begin_products();
#pragma unroll
    for (int k = 0; k < OUTS / 16; k++) wgmma(T(), sums, factors[k], upstream, 2 * k * PIXELS);
    end_products(), wait_for_products(), pin(sums);
    auto pair = [&](int n, int half) { return pair_of<T>(sums[n][2 * half], sums[n][2 * half + 1]); };
#pragma unroll
    for (int n = 0; n < 8; n += 2)
      store_transposed(&sorted.vector(tap * PIXELS + 8 * n + lane % 16, 2 * warp + lane / 16),
                       {pair(n, 0), pair(n + 1, 0), pair(n, 1), pair(n + 1, 1)});
  }
}

// The patch that a warp is in. Pixel 8 · j + 2 · q + e is in row 2 · j + q / 2 and column 2 · e + q % 2. In a matrix
// with a column for each pixel, lane q of a row then holds exactly one corner of any cell.
template <typename T> struct Patch {
  const Geometry& g;
  const T* x;  // both at the slab's first channel
  float* grad_x;
  float unscale;
  int places[2];  // of this lane's two pixels in the map, or -1
  unsigned touched[2] = {};
  Words pixels[2];
  float grads[8][4] = {};

  // Adds the gradients to the pixels that were `left`, where a sample touched them.
  // With PERMUTED, each 32 channels of `grad_x` are [half of a vector, lane, 4], so that an atomic fills whole sectors.
  __device__ void leave(const int (&left)[2]) {
    unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < 2 && WANTS_INPUT; j++) {
      if (__ballot_sync(0xffffffff, touched[j]) >> lane / LANES * LANES & 15 && left[j] >= 0) {
        float* to = at(grad_x, left[j] * GROUP + lane % LANES * (PERMUTED ? 4 : WIDTH));
#pragma unroll
        for (int w = 0; w < 8; w += 2) {
          auto term = [&](int e) { return grads[w + e / 2][2 * j + e % 2] * unscale; };
          pk::Vec<float, 4> terms = {term(0), term(1), term(2), term(3)};
          add_atomically(to + w / 4 * SPAN + w % 4 * (PERMUTED ? 8 : 2), terms);
        }
      }
      touched[j] = 0;
    }
#pragma unroll
    for (int i = 0; i < 32; i++) grads[i / 4][i % 4] = 0;
  }

  __device__ void enter(unsigned next) {
    unsigned row = threadIdx.x % 32 / LANES;
    int y = int(next >> 14) * 3 - 1 + row / 4, column = int(next % 16384) * 3 - 1 + row % 2 * 2 + row / 2 % 2;
#pragma unroll
    for (int j = 0; j < 2; j++) {
      places[j] = g.holds(y + 2 * j, column) ? (y + 2 * j) * g.width + column : -1;
      const T* from = or_zeros(places[j] >= 0, at(x, places[j] * g.x_pixel + threadIdx.x % LANES * WIDTH));
#pragma unroll
      for (int p = 0; p < 2 && (WANTS_POINTS || WANTS_COLUMNS); p++)
        pixels[j].vectors[p] = pk::load_as<uint4>(from + p * SPAN);
    }
  }
};

// One of the two samples that a lane has a part in. The lane holds one `corner` of it, which is pixel (j, e).
struct Corner {
  bool real;
  unsigned sample, corner, j, e, column;
  unsigned parts[2][2];  // its row of S, as [large or small part][j]. Two halves keep float32's precision.

  template <typename T> __device__ static Corner of(const Sorted& sorted, int first, int count, int row) {
    Corner c = {row < count};
    int place = first + min(row, count - 1);
    unsigned y = sorted.cells[place] / 4 % 4, x = sorted.cells[place] % 4;
    c.sample = sorted.order[place], c.corner = threadIdx.x % LANES ^ (y % 2 * 2 + x % 2);
    c.j = (y + c.corner / 2) / 2, c.e = (x + c.corner % 2) / 2;
    Point point = sorted.points[c.sample];
    float weight = c.real ? Sample<float>{0, 0, point.down, point.right}.weight(c.corner) * point.mask : 0;
    float parts[2] = {weight, weight - float(T(weight))};
#pragma unroll
    for (int part = 0; part < 2; part++) {
      unsigned word = pair_of<T>(parts[part], 0) << 16 * c.e;
      c.parts[part][0] = c.j ? 0 : word, c.parts[part][1] = c.j ? word : 0;
    }
    c.column = point.column;
    return c;
  }
};

template <typename T> __device__ void add_grads(Patch<T>& patch, const Corner (&c)[2], const Words (&grads)[2]) {
  uint4 flipped[2];
#pragma unroll
  for (int part = 0; part < 2; part++)
    flipped[part] = {transposed(c[0].parts[part][0]), transposed(c[0].parts[part][1]),
                     transposed(c[1].parts[part][0]), transposed(c[1].parts[part][1])};
  patch.touched[0] |= flipped[0].x | flipped[0].z, patch.touched[1] |= flipped[0].y | flipped[0].w;
#pragma unroll
  for (int w = 0; w < 8; w++) {
    uint2 b = {transposed(grads[0].at[w]), transposed(grads[1].at[w])};
    mma(T(), patch.grads[w], flipped[1], b), mma(T(), patch.grads[w], flipped[0], b);
  }
}

template <typename T>
__device__ void add_dots(const Patch<T>& patch, const Corner (&c)[2], const Words (&grads)[2], Sorted& sorted) {
  float dots[2][4] = {};
#pragma unroll
  for (int w = 0; w < 8; w += 2) {
    uint4 a = {grads[0].at[w], grads[1].at[w], grads[0].at[w + 1], grads[1].at[w + 1]};
#pragma unroll
    for (int j = 0; j < 2; j++) mma(T(), dots[j], a, {patch.pixels[j].at[w], patch.pixels[j].at[w + 1]});
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    float upper = c[i].e ? dots[0][2 * i + 1] : dots[0][2 * i], lower = c[i].e ? dots[1][2 * i + 1] : dots[1][2 * i];
    float dot = c[i].j ? lower : upper, &sum = sorted.dots[c[i].sample].at[c[i].corner];
    if (c[i].real) sum = GROUP > SLAB ? sum + dot : dot;
  }
}

template <typename T> __device__ void write_columns(const Patch<T>& patch, const Corner (&c)[2], T* columns) {
  Words samples[2];
#pragma unroll
  for (int w = 0; w < 8; w++) {
    uint2 b = {transposed(patch.pixels[0].at[w]), transposed(patch.pixels[1].at[w])};
    float sums[4] = {};
#pragma unroll
    for (int part = 1; part >= 0; part--)
      mma(T(), sums, {c[0].parts[part][0], c[1].parts[part][0], c[0].parts[part][1], c[1].parts[part][1]}, b);
#pragma unroll
    for (int i = 0; i < 2; i++)
      samples[i].at[w] = pair_of<T>(sums[2 * i] * patch.unscale, sums[2 * i + 1] * patch.unscale);
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    // Streaming stores leave more of L2 to x's gradient.
    uint4* to = *at(reinterpret_cast<uint4(*)[RUN / WIDTH]>(columns), c[i].column) + threadIdx.x % LANES;
    if (c[i].real) __stcs(to, samples[i].vectors[0]), __stcs(to + LANES, samples[i].vectors[1]);
  }
}

// At each step, a warp takes up to 16 samples of its part of the list that lie in one patch. Any order of the list
// gives the right result, so large offsets cost only speed.
template <typename T> __device__ void walk(Patch<T> patch, Sorted& sorted, T* columns) {
  int lane = threadIdx.x % 32, first = sorted.starts[threadIdx.x / 32], end = sorted.starts[threadIdx.x / 32 + 1];
  if (first == end) return;
  unsigned name = sorted.cells[first] / 16;
  patch.enter(name);
#pragma unroll 1
  do {
    unsigned own = first + lane < end ? sorted.cells[first + lane] / 16 : ~0u;
    int count = __ffs(__ballot_sync(0xffffffff, own != name) | 1 << 16) - 1;
    unsigned next = __shfl_sync(0xffffffff, own, count);
    Corner corners[2] = {Corner::of<T>(sorted, first, count, lane / LANES),
                         Corner::of<T>(sorted, first, count, lane / LANES + 8)};
    Words grads[2];  // A row that is not real repeats the last sample, with weights of 0.
#pragma unroll
    for (int n = 0; n < 4; n++)
      grads[n / 2].vectors[n % 2] = sorted.vector(corners[n / 2].sample, n % 2 * LANES + lane % LANES);
    int places[2] = {patch.places[0], patch.places[1]};
    if (WANTS_INPUT) add_grads(patch, corners, grads);
    if (WANTS_POINTS) add_dots(patch, corners, grads, sorted);
    if (WANTS_COLUMNS) write_columns(patch, corners, columns);
    if (next != name) patch.enter(next);  // before the last patch's atomics, which hide the wait for its pixels
    if (next != name) patch.leave(places);
    name = next, first += count;
  } while (first < end);
}

// Turns the bins' counts into their first places, and cuts the list so that the warps get equal work. A step of up to
// 16 samples counts 2, and a patch 1 more. The work is summed in the upper half of each bin.
__device__ inline void share_out(Sorted& sorted) {
  int count = sorted.bins[threadIdx.x], work = count ? (count + 15) / 16 * 2 + 1 : 0;
  sorted.bins[threadIdx.x] += work << 16;
  count_before<THREADS>(sorted);
  int first = sorted.bins[threadIdx.x] % 65536, done = sorted.bins[threadIdx.x] >> 16;
  int total = sorted.bins[THREADS] >> 16;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++)
    if (unsigned ahead = warp * total / WARPS - done; ahead < work)
      sorted.starts[warp] = first + min(int(ahead) / 2 * 16, count);
  if (threadIdx.x == 0) sorted.starts[WARPS] = sorted.bins[THREADS] % 65536;
}

// `upstream` is the output's gradient, as [weight group, pixel, out].
template <typename T, typename Offset, typename Mask = Offset>
__global__ void __launch_bounds__(THREADS, 512 / THREADS)
    patch_scatter(const T* x, const Offset* offset, const Mask* mask, T* columns, float* grad_x, Offset* grad_offset,
                  Mask* grad_mask, Geometry g, const T* upstream, const T* weights,
                  unsigned channels_per_weight_group) {
  extern __shared__ __align__(128) char memory[];
  Sorted& sorted = *reinterpret_cast<Sorted*>(memory);
  unsigned group = blockIdx.x % g.groups(), tile = blockIdx.x / g.groups(), tiles = (g.area() + PIXELS - 1) / PIXELS;
  unsigned spot = threadIdx.x % PIXELS, in_image = tile % tiles * PIXELS + spot;
  int first_tap = blockIdx.y * TILE_TAPS, taps = min(TILE_TAPS, TAPS - first_tap);
  Pixel pixel = nth_pixel(g, min(in_image, g.area() - 1), 8);
  pixel.image = tile / tiles;
  if (pixel.x / 8 % 2) pixel.y = g.out_height - 1 - pixel.y;  // every other strip goes up, so a tile is in one piece
  auto in_tile = [&](int j) { return int(threadIdx.x / PIXELS) + j * ROWS; };
  auto real = [&](int j) { return in_image < g.area() && in_tile(j) < taps; };

  Deformation<Offset, Mask> deformation(g, offset, mask, pixel);
  typename Deformation<Offset, Mask>::Raw raw[EACH];
#pragma unroll
  for (int j = 0; j < EACH; j++) raw[j] = deformation.read(g, group, first_tap + min(in_tile(j), taps - 1));
  auto read_upstream = [&](unsigned channel) {
    size_t row = (size_t)(channel / channels_per_weight_group) * g.images * g.area() + pixel.in_batch(g);
#pragma unroll
    for (int j = 0; j < OUTS / WIDTH / ROWS; j++)
      sorted.upstream[in_tile(j)][spot] = pk::load_as<uint4>(upstream + row * OUTS + in_tile(j) * WIDTH);
    publish();
  };
  read_upstream(group * GROUP);
  sorted.bins[threadIdx.x] = 0;
  if (threadIdx.x == 0) sorted.exponent = 16;
  __syncthreads();

  Sample<float> samples[EACH];
  int places[EACH], bins[EACH], exponent = 0;
  unsigned cells[EACH];
  x += pixel.image * g.x_image + group * g.x_group;
#pragma unroll
  for (int j = 0; j < EACH; j++) {
    if (!real(j)) continue;
    Sample<float> s = samples[j] = deformation.template place<float>(g, first_tap + in_tile(j), raw[j]);
    unsigned y = s.y + 1, column = s.x + 1;
    bool touches = y <= g.height && column <= g.width;
    cells[j] = touches ? y / 3 << 18 | column / 3 << 4 | y % 3 << 2 | column % 3 : OUTSIDE << 4;
    // Patches that are far apart may share a bin, and the last bin is for samples outside the map.
    bins[j] = touches ? y / 3 % 15 * 16 + column / 3 % 16 : 255;
    places[j] = atomicAdd(&sorted.bins[bins[j]], 1);
    exponent = max(exponent, int(__float_as_uint(s.mask) >> 23 & 255) % 255);  // 0 for infinity and NaN
  }
  exponent = __reduce_max_sync(0xffffffff, exponent);
  if (threadIdx.x % 32 == 0) atomicMax(&sorted.exponent, exponent);
  __syncthreads();
  share_out(sorted);

  // The tile's largest mask is scaled to about 2¹⁴, so that float16 neither overflows nor loses the small weights.
  float unscale = SMALL_RANGE<T> ? __uint_as_float(sorted.exponent - 14 << 23) : 1;
  float scale = SMALL_RANGE<T> ? __uint_as_float(268 - sorted.exponent << 23) : 1;
#pragma unroll
  for (int j = 0; j < EACH; j++) {
    if (!real(j)) continue;
    int place = places[j] + sorted.bins[bins[j]] % 65536, sample = in_tile(j) * PIXELS + spot;
    unsigned column = pixel.in_image(g) * (g.channels / RUN * TAPS) + first_tap + in_tile(j);
    sorted.cells[place] = cells[j], sorted.order[place] = sample;
    sorted.points[sample] = {samples[j].down, samples[j].right, samples[j].mask * scale, column};
    if (GROUP > SLAB) sorted.dots[sample] = {};
  }

#pragma unroll 1
  for (unsigned slab = 0; slab < GROUP; slab += SLAB) {
    unsigned channel = group * GROUP + slab;
    const T* operands = weights + ((size_t)channel * TAPS + first_tap * SLAB) * OUTS;
    make_grads<T>(sorted, reinterpret_cast<const uint4*>(operands), taps);
    __syncthreads();
    if (RUN < GROUP && (slab + SLAB) % RUN == 0 && slab + SLAB < GROUP) read_upstream(channel + SLAB);
    walk<T>({g, x + slab, WANTS_INPUT ? plane_of(grad_x, g, pixel.image, group) + slab : nullptr, unscale}, sorted,
            columns + (size_t)pixel.image * g.area() * g.channels * TAPS + in_columns(channel, 0));
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < EACH && WANTS_POINTS; j++) {
    if (!real(j)) continue;
    int sample = in_tile(j) * PIXELS + spot;
    Point point = sorted.points[sample];
    Sample<float> s = {0, 0, point.down, point.right, point.mask * unscale};
    write_point_grads(g, pixel, group, first_tap + in_tile(j), s, sorted.dots[sample].at, grad_offset, grad_mask);
  }
}
