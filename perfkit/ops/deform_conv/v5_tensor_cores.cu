// The forward pass with no column buffer: samples go to shared memory a stage at a time, and from there into tensor
// cores. The sum runs over [channel / SLAB, tap, channel % SLAB], so that a slab's pixels stay in L1 for all taps.
//   PIXELS, OUTS            a block's tile of the output      DEPTH  samples that a thread takes in each stage
//   WARP_PIXELS, WARP_OUTS  a warp's; any warps left over split the sum, as gridDim.z does
#include "mma.cuh"
#include "vectors.cuh"

constexpr int PIECES = RUN / (LANES * WIDTH);  // vectors that a thread takes of each sample
constexpr int TEAMS = THREADS / LANES;         // that each take one sample at a time
constexpr int STAGE = RUN * TEAMS * DEPTH / PIXELS;  // terms of the sum
constexpr int PLACED = DEPTH > LANES ? DEPTH / LANES : 1, ROUND = PLACED * LANES / DEPTH;  // see `place_round`
constexpr int ACROSS = PIXELS / WARP_PIXELS, DOWN = OUTS / WARP_OUTS, SHARERS = THREADS / 32 / (ACROSS * DOWN);
constexpr int STEPS = STAGE / 32 / SHARERS;        // of 32 terms, that a warp takes of a stage
static_assert(STAGE % 64 == 0 && STEPS * 32 * SHARERS == STAGE);

struct Product {
  int outs, terms, stages;  // of one weight group; `stages` for each block
  unsigned channel, pixel;  // the output's strides
  long long image, part;
};

template <typename T> struct Tile {
  long long places[PIXELS];  // in the output
  union {
    alignas(16) T stages[2][PIXELS][STAGE];
    float sums[SHARERS][DOWN * 16][PIXELS + 4];
  };

  // Vectors change places by the pixel's low bits, so that neither stores nor loads meet in a bank.
  __device__ T* at(int stage, unsigned pixel, unsigned term) { return &stages[stage % 2][pixel][term ^ pixel % 8 * WIDTH]; }
};

#if PACKED && defined(__CUDA_ARCH__)
template <typename T> struct Weights {
  __half2 pairs[2];
  Weights() = default;
  __device__ Weights(pk::Vec<float, 4> w) : pairs{__floats2half2_rn(w.at[0], w.at[1]), __floats2half2_rn(w.at[2], w.at[3])} {}
  __device__ uint4 blend(const Corners<T, PIECES>& corners, int piece) const {
    __half2 sums[4];
#pragma unroll
    for (int c = 0; c < 4; c++) {
      __half2 weight = c % 2 ? __high2half2(pairs[c / 2]) : __low2half2(pairs[c / 2]), v[4];
      memcpy(v, &corners.loaded[piece][c].word, 16);
#pragma unroll
      for (int e = 0; e < 4; e++) sums[e] = c ? __hfma2(weight, v[e], sums[e]) : __hmul2(weight, v[e]);
    }
    uint4 packed;
    memcpy(&packed, sums, 16);
    return packed;
  }
};
#else
template <typename T> struct Weights {
  float w[4];
  Weights() = default;
  __device__ Weights(pk::Vec<float, 4> w) : w{w.at[0], w.at[1], w.at[2], w.at[3]} {}
  __device__ uint4 blend(const Corners<T, PIECES>& corners, int piece) const {
    return __builtin_bit_cast(uint4, corners.blend(piece, {w[0], w[1], w[2], w[3]}));
  }
};
#endif

template <typename T> struct Placed {
  unsigned first, inside;  // as Corners::load takes them
  Weights<T> weights;
};

template <typename V> __device__ V from_member(V value, int member) {
  if constexpr (LANES > 1) {
    unsigned words[sizeof(V) / 4];
    memcpy(words, &value, sizeof(V));
#pragma unroll
    for (unsigned& word : words) word = __shfl_sync(0xffffffff, word, member, LANES);
    memcpy(&value, words, sizeof(V));
  }
  return value;
}

// `weights` are packed as a warp's operands: [out / 16, term / 16, lane, 8].
template <typename T, typename Out, typename Offset, typename Mask = Offset, typename Bias = T>
__global__ void __launch_bounds__(THREADS, RESIDENT) sample_and_multiply(const T* x, const Offset* offset, const Mask* mask,
                                                               const T* weights, const Bias* bias, Out* out,
                                                               Geometry g, Product product) {
  extern __shared__ __align__(16) char memory[];
  Tile<T>& tile = *reinterpret_cast<Tile<T>*>(memory);
  unsigned out_tiles = (product.outs + OUTS - 1) / OUTS, weight_group = blockIdx.y / out_tiles;
  unsigned first_out = blockIdx.y % out_tiles * OUTS, first_channel = weight_group * (product.terms / TAPS);
  unsigned begin = blockIdx.z * product.stages * STAGE, end = min(begin + product.stages * STAGE, unsigned(product.terms));

  // A team's samples are numbered on from stage to stage. They go through the tile's pixels, and then through runs.
  unsigned team = threadIdx.x / LANES, member = threadIdx.x % LANES, pixels = g.images * g.area();
  __builtin_assume(team < TEAMS);
  auto spot_of = [&](unsigned sample) { return (sample * TEAMS + team) % PIXELS; };
  auto term_of = [&](unsigned sample) { return (sample * TEAMS + team) / PIXELS * RUN; };
  auto tap_of = [&](unsigned term) { return term / SLAB % TAPS; };
  auto channel_of = [&](unsigned term) { return first_channel + term / (SLAB * TAPS) * SLAB + term % SLAB; };

  Pixel pixel = nth_pixel(g, min(blockIdx.x * PIXELS + spot_of(member), pixels - 1), STRIP);
  Deformation<Offset, Mask> deformation(g, offset, mask, pixel);
  if (term_of(member) == 0) tile.places[spot_of(member)] = pixel.image * product.image + pixel.in_image(g) * product.pixel;

  // Each member works out where other samples lie, for ROUND stages at once, and tells the team when their turn comes.
  typename Deformation<Offset, Mask>::Raw raw[PLACED];
  Placed<T> placed[PLACED], current[DEPTH];
  auto own_term = [&](unsigned first, int j) { return min(first + term_of(j * LANES + member), end - RUN); };
  auto read_round = [&](unsigned first) {
#pragma unroll
    for (int j = 0; j < PLACED; j++)
      raw[j] = deformation.read(g, channel_of(own_term(first, j)) / GROUP, tap_of(own_term(first, j)));
  };
  auto place_round = [&](unsigned first) {
#pragma unroll
    for (int j = 0; j < PLACED; j++) {
      Sample<float> s = deformation.template place<float>(g, tap_of(own_term(first, j)), raw[j]);
      unsigned in_x = pixel.image * unsigned(g.x_image) + in_map(g, channel_of(own_term(first, j)));
      placed[j] = {in_x + corner_pixel(g, s, 0) * g.x_pixel, corners_inside(g, s), Weights<T>(masked_weights(s))};
    }
  };

  Corners<T, PIECES> corners[DEPTH];
  auto read_corners = [&](unsigned first, unsigned stage) {
    if (stage % ROUND == 0) place_round(first), read_round(first + ROUND * STAGE);
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      current[d] = from_member(placed[d / LANES], (stage * DEPTH + d) % LANES);
      corners[d].load(g, x, current[d].first + member * WIDTH, current[d].inside);
    }
  };

  // As a multiplier, it has its part of a warp's tile.
  unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, sharer = warp / (ACROSS * DOWN) % SHARERS;
  unsigned warp_pixel = warp % ACROSS * WARP_PIXELS, warp_row = warp / ACROSS % DOWN;
  uint4 factors[STEPS][WARP_OUTS / 16][2];
  float sums[WARP_OUTS / 16][WARP_PIXELS / 8][4] = {};
  auto read_weights = [&](unsigned first) {
#pragma unroll
    for (int m = 0; m < WARP_OUTS / 16; m++) {
      unsigned row = weight_group * product.outs + min(first_out + warp_row * WARP_OUTS + m * 16, product.outs - 16u);
      const uint4* words = reinterpret_cast<const uint4*>(weights + (size_t)row * product.terms) + lane;
#pragma unroll
      for (int s = 0; s < STEPS; s++) {
        const uint4* step = words + 2 * min(first + (s * SHARERS + sharer) * 32, end - 32);
        factors[s][m][0] = __ldg(step), factors[s][m][1] = __ldg(step + 32);
      }
    }
  };

  // Every load is issued a step before the barrier or the products that hide its wait.
  read_round(begin);
  read_weights(begin);
  read_corners(begin, 0);
#pragma unroll 1
  for (unsigned first = begin, stage = 0; first < end; first += STAGE, stage++) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++)
#pragma unroll
      for (int p = 0; p < PIECES; p++)
        *reinterpret_cast<uint4*>(tile.at(stage, spot_of(d), term_of(d) + (p * LANES + member) * WIDTH)) =
            current[d].weights.blend(corners[d], p);
    if (first + STAGE < end) read_corners(first + STAGE, stage + 1);
    __syncthreads();
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      unsigned step = (s * SHARERS + sharer) * 32;
      if (SLAB % STAGE && first + step >= end) break;
#pragma unroll
      for (int n = 0; n < WARP_PIXELS / 8; n++) {
        // The order of a sum's terms is free, so a lane's eight neighbours serve two products.
        unsigned column = warp_pixel + n * 8 + lane / 8 + lane / 4 % 2 * 4;
        uint4 b = *reinterpret_cast<const uint4*>(tile.at(stage, column, step + lane % 4 * WIDTH));
#pragma unroll
        for (int m = 0; m < WARP_OUTS / 16; m++) {
          mma(T(), sums[m][n], factors[s][m][0], {b.x, b.y});
          mma(T(), sums[m][n], factors[s][m][1], {b.z, b.w});
        }
      }
    }
    read_weights(first + STAGE);
  }

  // Through shared memory, to add the sharers' parts, and so that neighbouring threads store side by side.
  out += blockIdx.z * product.part;
  long long own_place = tile.places[threadIdx.x % PIXELS];
  auto place_of = [&](unsigned column) { return CHANNELS_LAST ? tile.places[column] : own_place; };
#pragma unroll
  for (int m = 0; m < WARP_OUTS / 16; m++) {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < WARP_PIXELS / 8; n++)
#pragma unroll
      for (int e = 0; e < 4; e++)
        tile.sums[sharer][warp_row * 16 + e / 2 * 8 + lane / 4][warp_pixel + n * 8 + e % 2 * 4 + lane % 4] = sums[m][n][e];
    __syncthreads();
#pragma unroll
    for (unsigned next = 0; next < DOWN * 16 * PIXELS; next += THREADS) {
      unsigned j = next + threadIdx.x;
      unsigned row = CHANNELS_LAST ? j % (DOWN * 16) : j / PIXELS, column = CHANNELS_LAST ? j / (DOWN * 16) : threadIdx.x % PIXELS;
      unsigned in_group = first_out + row / 16 * WARP_OUTS + m * 16 + row % 16, channel = weight_group * product.outs + in_group;
      if (DOWN * 16 * PIXELS % THREADS && j >= DOWN * 16 * PIXELS) break;
      float sum = pk::add_up<SHARERS, DOWN * 16 * (PIXELS + 4)>(&tile.sums[0][row][column]);
      if (BIASED && blockIdx.z == 0 && in_group < product.outs) sum += float(bias[channel]);
      Out* address = at(out + place_of(column), channel * product.channel);
      if (in_group < product.outs && blockIdx.x * PIXELS + column < pixels) *address = Out(sum);
    }
  }
}
