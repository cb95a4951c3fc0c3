// The forward pass with no column buffer: samples go to shared memory a stage at a time, and from there into tensor
// cores. The sum runs over [channel / SLAB, tap, channel % SLAB], so that a slab's pixels stay in L1 for all taps.
//   PIXELS, OUTS  a block's tile of the output      DEPTH  samples that a thread takes in each stage
//   WARP_OUTS     a warp takes these for all of the tile's pixels, and any warps left over split the sum
#include "mma.cuh"
#include "vectors.cuh"

constexpr int TEAMS = THREADS / LANES;               // that each take one sample at a time
constexpr int STAGE = RUN * TEAMS * DEPTH / PIXELS;  // terms of the sum
constexpr int STEP = 4 * WIDTH;                      // terms that a warp loads at once
constexpr int DOWN = OUTS / WARP_OUTS, SHARERS = THREADS / 32 / DOWN, STEPS = STAGE / STEP / SHARERS;
constexpr int PLACED = DEPTH > LANES ? DEPTH / LANES : 1, ROUND = PLACED * LANES / DEPTH;  // see Sampler
static_assert(RUN == LANES * WIDTH && STAGE % (2 * STEP) == 0 && STEPS * STEP * SHARERS == STAGE);

template <typename T> struct Tile {
  long long places[PIXELS];  // in the output
  union {
    alignas(16) T stages[2][PIXELS][STAGE];
    float sums[SHARERS][DOWN * 16][PIXELS + 4];
  };

  // Vectors change places by the pixel's low bits, so that neither stores nor loads meet in a bank.
  __device__ uint4& vector(unsigned stage, unsigned pixel, unsigned term) {
    return reinterpret_cast<uint4&>(stages[stage % 2][pixel][term ^ pixel % 8 * WIDTH]);
  }
};

// A team's samples are numbered on from stage to stage. They go through the tile's pixels, and then through runs.
__device__ inline unsigned in_block(unsigned sample) { return sample * TEAMS + threadIdx.x / LANES % TEAMS; }
__device__ inline unsigned spot_of(unsigned sample) { return in_block(sample) % PIXELS; }
__device__ inline unsigned term_of(unsigned sample) { return in_block(sample) / PIXELS * RUN; }

// Each member of a team works out where other samples lie, for ROUND stages at once, and tells the rest in turn.
template <typename T, typename Offset, typename Mask> struct Sampler {
  struct Placed {
    pk::Vec<float, 4> weights;
    unsigned first, inside;  // as Corners::load takes them
  };

  const Geometry& g;
  const T* x;
  Deformation<Offset, Mask> deformation;
  unsigned first_channel, terms, member = threadIdx.x % LANES;
  typename Deformation<Offset, Mask>::Raw raw[PLACED];
  Placed placed[PLACED];
  pk::Vec<float, 4> weights[DEPTH];
  Corners<T> corners[DEPTH];

  __device__ unsigned term(unsigned stage, int j) const {
    return min(stage * STAGE + term_of(j * LANES + member), terms - RUN);
  }
  __device__ static unsigned tap(unsigned term) { return term / SLAB % TAPS; }
  __device__ unsigned channel(unsigned term) const { return first_channel + term / (SLAB * TAPS) * SLAB + term % SLAB; }

  __device__ void read_offsets(unsigned stage) {
#pragma unroll
    for (int j = 0; j < PLACED; j++) raw[j] = deformation.read(g, channel(term(stage, j)) / GROUP, tap(term(stage, j)));
  }

  __device__ void read_corners(unsigned stage) {
    if (stage % ROUND == 0) {
#pragma unroll
      for (int j = 0; j < PLACED; j++) {
        Sample<float> s = deformation.template place<float>(g, tap(term(stage, j)), raw[j]);
        unsigned first = deformation.pixel.image * unsigned(g.x_image) + in_map(g, channel(term(stage, j)));
        placed[j] = {masked_weights(s), first + corner_pixel(g, s, 0) * g.x_pixel, corners_inside(g, s)};
      }
      read_offsets(stage + ROUND);
    }
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      unsigned teller = (stage * DEPTH + d) % LANES;
      auto told = [&](auto own) { return LANES == 1 ? own : __shfl_sync(0xffffffff, own, teller, LANES); };
      const Placed& own = placed[d / LANES];
      corners[d].load(g, x, told(own.first) + member * WIDTH, told(own.inside));
#pragma unroll
      for (int c = 0; c < 4; c++) weights[d].at[c] = told(own.weights.at[c]);
    }
  }

  __device__ void write(Tile<T>& tile, unsigned stage) const {
#pragma unroll
    for (int d = 0; d < DEPTH; d++)
      tile.vector(stage, spot_of(d), term_of(d) + member * WIDTH) =
          __builtin_bit_cast(uint4, corners[d].blend(0, weights[d]));
  }
};

// A warp's part of the product. `weights` are packed as its operands: [out / 16, term / (2 · WIDTH), lane, WIDTH].
template <typename T> struct Multiplier {
  const T* weights;
  const Product& product;
  unsigned first_out, lane = threadIdx.x % 32;
  unsigned row = threadIdx.x / 32 % DOWN, sharer = threadIdx.x / 32 / DOWN % SHARERS;
  uint4 factors[STEPS][WARP_OUTS / 16][2];
  Sum<T> sums[WARP_OUTS / 16][PIXELS / 8][4] = {};

  __device__ unsigned in_stage(int step) const { return (step * SHARERS + sharer) * STEP; }

  __device__ void read_weights(unsigned stage) {
#pragma unroll
    for (int m = 0; m < WARP_OUTS / 16; m++) {
      unsigned out = min(first_out + row * WARP_OUTS + m * 16, product.outs - 16);
      const T* rows = weights + (size_t)out * product.terms + lane * WIDTH;
#pragma unroll
      for (int s = 0; s < STEPS; s++) {
        unsigned term = min(stage * STAGE + in_stage(s), product.terms - STEP);
        auto words = reinterpret_cast<const uint4*>(at(rows, 16 * term));
        factors[s][m][0] = __ldg(words), factors[s][m][1] = __ldg(words + 32);
      }
    }
  }

  __device__ void multiply(Tile<T>& tile, unsigned stage) {
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      if (SLAB % STAGE && stage * STAGE + in_stage(s) >= product.terms) break;
#pragma unroll
      for (int n = 0; n < PIXELS / 8; n++) {
        // The order of a sum's terms is free, so a lane's vector of neighbours serves two products.
        uint4 b = tile.vector(stage, n * 8 + lane / 8 + lane / 4 % 2 * 4, in_stage(s) + lane % 4 * WIDTH);
#pragma unroll
        for (int m = 0; m < WARP_OUTS / 16; m++) {
          mma(T(), sums[m][n], factors[s][m][0], {b.x, b.y});
          mma(T(), sums[m][n], factors[s][m][1], {b.z, b.w});
        }
      }
    }
  }

  __device__ void write(Tile<T>& tile, int m) const {
#pragma unroll
    for (int n = 0; n < PIXELS / 8; n++)
#pragma unroll
      for (int e = 0; e < 4; e++)
        tile.sums[sharer][row * 16 + e / 2 * 8 + lane / 4][n * 8 + e % 2 * 4 + lane % 4] = sums[m][n][e];
  }
};

template <typename T, typename Offset, typename Mask = Offset, typename Bias = T>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    sample_and_multiply(const T* x, const Offset* offset, const Mask* mask, const T* weights, const Bias* bias, T* out,
                        Geometry g, Product product) {
  __shared__ Tile<T> tile;
  unsigned out_tiles = (product.outs + OUTS - 1) / OUTS, weight_group = blockIdx.y / out_tiles;
  unsigned first_out = blockIdx.y % out_tiles * OUTS, first_pixel = blockIdx.x * PIXELS, pixels = g.images * g.area();

  unsigned member = threadIdx.x % LANES;
  Pixel pixel = nth_pixel(g, min(first_pixel + spot_of(member), pixels - 1), 16);
  if (term_of(member) == 0)
    tile.places[spot_of(member)] = pixel.image * product.image + pixel.in_image(g) * product.pixel;
  unsigned first_channel = weight_group * (product.terms / TAPS);
  Sampler<T, Offset, Mask> sampler = {g, x, {g, offset, mask, pixel}, first_channel, product.terms};
  Multiplier<T> multiplier = {weights + (size_t)weight_group * product.outs * product.terms, product, first_out};

  // Every load is issued just before a barrier or products that hide its wait.
  sampler.read_offsets(0);
  multiplier.read_weights(0);
  sampler.read_corners(0);
#pragma unroll 1
  for (unsigned stage = 0; stage * STAGE < product.terms; stage++) {
    sampler.write(tile, stage);
    if ((stage + 1) * STAGE < product.terms) sampler.read_corners(stage + 1);
    __syncthreads();
    multiplier.multiply(tile, stage);
    multiplier.read_weights(stage + 1);
  }

  // Through shared memory, to add the sharers' parts, and so that neighbouring threads store side by side.
  constexpr unsigned ROWS = DOWN * 16;
#pragma unroll
  for (int m = 0; m < WARP_OUTS / 16; m++) {
    __syncthreads();
    multiplier.write(tile, m);
    __syncthreads();
#pragma unroll
    for (unsigned next = 0; next < ROWS * PIXELS; next += THREADS) {
      unsigned i = next + threadIdx.x;
      if (ROWS * PIXELS % THREADS && i >= ROWS * PIXELS) break;
      unsigned row = CHANNELS_LAST ? i % ROWS : i / PIXELS, spot = CHANNELS_LAST ? i / ROWS : threadIdx.x % PIXELS;
      unsigned in_group = first_out + row / 16 * WARP_OUTS + m * 16 + row % 16;
      unsigned channel = weight_group * product.outs + in_group;
      float sum = pk::add_up<SHARERS, ROWS * (PIXELS + 4)>(&tile.sums[0][row][spot]);
      if (BIASED && in_group < product.outs) sum += float(bias[channel]);
      T* address = at(out + tile.places[spot], channel * product.channel);
      if (in_group < product.outs && first_pixel + spot < pixels) *address = T(sum);
    }
  }
}
