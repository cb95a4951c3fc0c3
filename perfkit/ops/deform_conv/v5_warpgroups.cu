// The forward pass on Hopper. v5_tensor_cores.cu passes every sample through shared memory, and each of its warps loads
// its own weights. Here a thread blends exactly the samples that it holds as an operand of wgmma, so they stay in its
// registers. The weights arrive in shared memory by bulk copies, and the tensor cores read them there.
// The sum runs over [channel / SLAB, tap, channel % SLAB], in steps of four vectors, one for each of four lanes.
//   OUTS  of a weight group, which are PADDED or not      STEPS  in a stage; they share their coordinates
//   RING  stages of weights in shared memory
#include "vectors.cuh"
#include "wgmma.cuh"

constexpr int PIXELS = THREADS / 2, STEP = LANES * WIDTH, STAGE = STEPS * STEP;
constexpr int AHEAD = RING - 2;  // the other slot lets one warpgroup blend while another multiplies
static_assert(LANES == 4 && WIDTH == 8 && OUTS % 64 == 0 && SLAB % STAGE == 0 && RUN % STAGE == 0 && RING >= 3);

// A stage's weights are [step, word of a lane's vector, out], and each vector has that word for the four lanes.
struct Ring {
  uint4 stages[RING][STEPS][4][OUTS];
  Barrier filled[RING], used[RING];

  // One thread fills a slot, once every warp has used the stage that was there.
  __device__ void fill(const uint4* weights, unsigned stage) {
    unsigned slot = stage % RING;
    if (stage >= RING) used[slot].wait(stage / RING - 1);
    filled[slot].arrive_and_copy(stages[slot], weights + (size_t)stage * STEPS * 4 * OUTS, sizeof stages[0]);
  }
};

// Where a sample's corners are. One outside the map has no weight, and is read from its neighbour inside.
template <typename T> struct Placed {
  const T* first;
  unsigned right, down;  // in elements
  pk::Vec<float, 4> weights;

  __device__ Placed() = default;
  __device__ Placed(const Geometry& g, const T* x, unsigned channel, Sample<float> s) {
    float rows[2] = {(1 - s.down) * s.mask, s.down * s.mask}, columns[2] = {1 - s.right, s.right};
    bool inside[2][2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      inside[0][i] = unsigned(s.y + i) < g.height, inside[1][i] = unsigned(s.x + i) < g.width;
      rows[i] *= inside[0][i], columns[i] *= inside[1][i];  // a product, so that a NaN stays
    }
    weights = {rows[0] * columns[0], rows[0] * columns[1], rows[1] * columns[0], rows[1] * columns[1]};
    bool wanted = (inside[0][0] | inside[0][1]) & (inside[1][0] | inside[1][1]);
    first = or_zeros(wanted, at(x, (max(s.y, 0) * unsigned(g.width) + max(s.x, 0)) * g.x_pixel + channel));
    right = wanted & inside[1][0] & inside[1][1] ? g.x_pixel : 0;
    down = wanted & inside[0][0] & inside[0][1] ? g.x_pixel * g.width : 0;
  }

  __device__ Placed of_lane(int lane) const {
    auto told = [&](auto own) { return __shfl_sync(0xffffffff, own, lane, LANES); };
    Placed other;
    other.first = reinterpret_cast<const T*>(told((unsigned long long)first));
    other.right = told(right), other.down = told(down);
#pragma unroll
    for (int c = 0; c < 4; c++) other.weights.at[c] = told(weights.at[c]);
    return other;
  }
};

// Takes the samples of a thread's two pixels. It loads corners a stage before it blends them, and offsets before that.
// Four lanes have the same samples, so each places one pixel for one of two stages, and tells the others.
template <typename T, typename Offset, typename Mask> struct Sampler {
  const Geometry& g;
  const T* x;
  Deformation<Offset, Mask> deformation;
  unsigned first_channel, terms, lane = threadIdx.x % LANES;
  typename Deformation<Offset, Mask>::Raw raw;
  Placed<T> placed;
  pk::Vec<float, 4> weights[2];
  Corners<T, STEPS> corners[2];

  __device__ unsigned term(unsigned stage) const { return min((stage + lane / 2) * STAGE, terms - STAGE); }
  __device__ static unsigned tap(unsigned term) { return term / SLAB % TAPS; }
  __device__ unsigned channel(unsigned term) const { return first_channel + term / (SLAB * TAPS) * SLAB + term % SLAB; }

  __device__ void read_offsets(unsigned stage) {
    raw = deformation.read(g, channel(term(stage)) / GROUP, tap(term(stage)));
  }

  __device__ void place(unsigned stage) {
    unsigned first = deformation.pixel.image * unsigned(g.x_image) + in_map(g, channel(term(stage)));
    placed = {g, x, first, deformation.template place<float>(g, tap(term(stage)), raw)};
    read_offsets(stage + 2);
  }

  // Two pixels are loaded at a time. Every other one starts with its second step, so that they use different banks.
  __device__ static bool swaps() { return STEPS == 2 && threadIdx.x / LANES % 2; }

  __device__ void read_corners(unsigned stage, int row) {
    Placed<T> sample = placed.of_lane(stage % 2 * 2 + row);
#pragma unroll
    for (int s = 0; s < STEPS; s++)
#pragma unroll
      for (int c = 0; c < 4; c++) {
        const T* corner = at(sample.first, lane * WIDTH + swaps() * STEP + c / 2 * sample.down + c % 2 * sample.right);
        corners[row].loaded[s][c].load(corner + s * (swaps() ? -STEP : STEP));
      }
    weights[row] = sample.weights;
  }

  // Blends one pixel's samples of this stage, and starts to load those of the next.
  __device__ void take(unsigned stage, int row, uint4 (&samples)[STEPS]) {
    auto blend = [&](int s) { return __builtin_bit_cast(uint4, corners[row].blend(s, weights[row])); };
    uint4 first = blend(0), last = blend(STEPS - 1);
    samples[0] = swaps() ? last : first, samples[STEPS - 1] = swaps() ? first : last;
#pragma unroll
    for (int s = 0; s < STEPS; s++) pin(samples[s]);
    read_corners(stage + 1, row);
  }
};

template <typename T, typename Offset, typename Mask = Offset, typename Bias = T>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    sample_into_wgmma(const T* x, const Offset* offset, const Mask* mask, const T* packed_weights, const Bias* bias,
                      T* out, Geometry g, Product product) {
  extern __shared__ __align__(128) char memory[];
  Ring& ring = *reinterpret_cast<Ring*>(memory);
  unsigned weight_group = blockIdx.y, stages = product.terms / STAGE, pixels = g.images * g.area();
  auto weights = reinterpret_cast<const uint4*>(packed_weights + (size_t)weight_group * product.terms * OUTS);

  unsigned first_pixel = blockIdx.x * PIXELS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / LANES;
  Pixel pixel = nth_pixel(g, min(first_pixel + threadIdx.x % 2 * 8, pixels - 1), 16);
  Sampler<T, Offset, Mask> sampler = {g, x, {g, offset, mask, pixel}, weight_group * (product.terms / TAPS),
                                      product.terms};
  sampler.read_offsets(0);
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < RING; slot++) ring.filled[slot].start(1), ring.used[slot].start(THREADS / 32);
    publish();
#pragma unroll
    for (unsigned stage = 0; stage < AHEAD; stage++)
      if (stage < stages) ring.fill(weights, stage);
  }
  sampler.place(0);
  sampler.read_corners(0, 0), sampler.read_corners(0, 1);
  __syncthreads();

  Sums sums[OUTS / 64] = {};
#pragma unroll 1
  for (unsigned stage = 0; stage < stages; stage++) {
    uint4 samples[2][STEPS];
    sampler.take(stage, 0, samples[0]);
    // With this wait between the two pixels, the compiler starts the first one's loads before it blends the second.
    if (threadIdx.x == 0 && stage + AHEAD < stages) ring.fill(weights, stage + AHEAD);
    ring.filled[stage % RING].wait(stage / RING);
    __syncwarp();
    sampler.take(stage, 1, samples[1]);
    Descriptor b = {ring.stages[stage % RING][0][0], OUTS};
    begin_products();
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      uint4 upper = samples[0][s], lower = samples[1][s];
#pragma unroll
      for (int n = 0; n < OUTS / 64; n++) {
        wgmma(T(), sums[n], {upper.x, lower.x, upper.y, lower.y}, b, 4 * s * OUTS + 64 * n);
        wgmma(T(), sums[n], {upper.z, lower.z, upper.w, lower.w}, b, (4 * s + 2) * OUTS + 64 * n);
      }
    }
    end_products();
    if (stage % 2 == 0) sampler.place(stage + 2);
    wait_for_products();  // the next samples take the same registers
    ring.used[stage % RING].arrive_for_warp();
  }
#pragma unroll
  for (int n = 0; n < OUTS / 64; n++) pin(sums[n]);

  unsigned first_out = threadIdx.x % LANES * 2;
  unsigned first_channel = weight_group * product.outs + first_out;
  T* rows[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    long long place = pixel.image * product.image + pixel.in_image(g) * product.pixel;
    rows[row] = at(out + __shfl_sync(0xffffffff, place, row, LANES), first_channel * product.channel);
  }
#pragma unroll
  for (int i = 0; i < OUTS / 4; i++) {
    unsigned further = i / 2 * 8 + i % 2;
    if (PADDED && first_out + further >= product.outs) break;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float sum = sums[i / 16][i / 2 % 8][2 * row + i % 2];
      if (BIASED) sum += float(bias[first_channel + further]);
      if (first_pixel + 8 * row < pixels) *at(rows[row], further * product.channel) = T(sum);
    }
  }
}
