// The kernels of development.py. Sizes are whole numbers of blocks, and a block has 256 threads unless it says otherwise.

__device__ inline float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// Returns the sum over the block, in the lanes of its first warp.
__device__ inline float block_sum(float value) {
  __shared__ float of_warp[32];
  int lane = threadIdx.x % 32;
  value = pk::warp_sum(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return pk::warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.f);
}

// ---- Uncoalesced

// Planted: a thread walks along its own row, so a warp's loads are a row apart.
__global__ void row_sums_by_thread(const float* __restrict__ x, float* __restrict__ out, int width) {
  long long row = pk::thread_index();
  float sum = 0;
  for (int k = 0; k < width; ++k) sum += x[row * width + k];
  out[row] = sum;
}

// Mended: a warp reads a row together.
__global__ void row_sums_by_warp(const float4* __restrict__ x, float* __restrict__ out, int width) {
  long long row = pk::thread_index() / 32;
  float sum = 0;
  for (int k = threadIdx.x % 32; k < width / 4; k += 32) sum += sum_of(x[row * (width / 4) + k]);
  sum = pk::warp_sum(sum);
  if (threadIdx.x % 32 == 0) out[row] = sum;
}

// Planted: a warp's stores go down a column. The block is 32 by 8.
__global__ void transpose_direct(const float* __restrict__ x, float* __restrict__ out, int rows, int columns) {
  int column = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y * 32 + threadIdx.y;
#pragma unroll
  for (int k = 0; k < 32; k += 8) out[column * rows + row + k] = x[(row + k) * columns + column];
}

// Planted: the velocities are read out of an array of structs, with the positions between them.
struct Particle {
  float x, y, z, vx, vy, vz;
};
__global__ void energy_of_structs(const Particle* __restrict__ particles, float* __restrict__ out) {
  long long i = pk::thread_index();
  const Particle& p = particles[i];
  out[i] = 0.5f * (p.vx * p.vx + p.vy * p.vy + p.vz * p.vz);
}

// Mended: each field has its own array.
__global__ void energy_of_arrays(const float* __restrict__ vx, const float* __restrict__ vy,
                                 const float* __restrict__ vz, float* __restrict__ out) {
  long long i = pk::thread_index();
  out[i] = 0.5f * (vx[i] * vx[i] + vy[i] * vy[i] + vz[i] * vz[i]);
}

// ---- Bank conflicts

// Planted if PAD is 0: a column of the tile lies in one bank. The block is 32 by 8.
template <int PAD>
__global__ void transpose_tiled(const float* __restrict__ x, float* __restrict__ out, int rows, int columns) {
  __shared__ float tile[32][32 + PAD];
  int left = blockIdx.x * 32, top = blockIdx.y * 32, tx = threadIdx.x, ty = threadIdx.y;
#pragma unroll
  for (int k = 0; k < 32; k += 8) tile[ty + k][tx] = x[(top + ty + k) * columns + left + tx];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 32; k += 8) out[(left + ty + k) * rows + top + tx] = tile[tx][ty + k];
}

// Planted if STRIDED: the tree over 4,096 values doubles its stride at each level, so lanes meet in ever fewer banks.
template <int STRIDED>
__global__ void tree_sums(const float4* __restrict__ x, float* __restrict__ out) {
  __shared__ float4 staged[1024];
  float* partial = reinterpret_cast<float*>(staged);
#pragma unroll
  for (int k = 0; k < 1024; k += 256) staged[k + threadIdx.x] = x[blockIdx.x * 1024 + k + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int level = 0; level < 7; ++level) {
    int pairs = 2048 >> level, stride = 1 << level;
#pragma unroll
    for (int first = 0; first < pairs; first += 256) {
      int i = first + threadIdx.x;
      if (pairs < 256 && i >= pairs) break;
      if (STRIDED) partial[2 * stride * i] += partial[2 * stride * i + stride];
      else partial[i] += partial[i + pairs];
    }
    __syncthreads();
  }
  if (threadIdx.x >= 32) return;
  float sum = pk::warp_sum(partial[STRIDED ? 128 * threadIdx.x : threadIdx.x]);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

// Planted if BY_THREAD: each thread's 16 counters lie side by side, so lanes that count the same bin share a bank.
template <int BY_THREAD>
__global__ void column_histograms(const float* __restrict__ x, int* __restrict__ out, int rows, int columns) {
  __shared__ int counters[256 * 16];
  int* mine = counters + (BY_THREAD ? 16 * threadIdx.x : threadIdx.x);
  const int step = BY_THREAD ? 1 : 256, column = pk::thread_index();
  for (int bin = 0; bin < 16; ++bin) mine[bin * step] = 0;
  for (int row = 0; row < rows; row += 4) {
    float values[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) values[k] = x[(row + k) * columns + column];
#pragma unroll
    for (int k = 0; k < 4; ++k) ++mine[min(max(int(0.5f * values[k] + 8.f), 0), 15) * step];
  }
  for (int bin = 0; bin < 16; ++bin) out[bin * columns + column] = mine[bin * step];
}

// ---- Divergence

// One of four fixed-point iterations, all of which converge for x between 0 and 1.
template <int WHICH, int STEPS>
__device__ inline float settle(float x) {
  float y = x;
#pragma unroll
  for (int k = 0; k < STEPS; ++k) {
    if (WHICH == 0) y = fmaf(y, 0.9f, x);
    if (WHICH == 1) y = fmaf(-0.25f * y, y, x);
    if (WHICH == 2) y = fmaf(fabsf(y), -0.7f, x);
    if (WHICH == 3) y = fmaf(y, x, 0.1f);
  }
  return y;
}

// Planted: four interleaved channels have a formula each, so neighbouring lanes take different branches.
__global__ void channels_by_lane(const float* __restrict__ x, float* __restrict__ out) {
  long long i = pk::thread_index();
  float value = x[i];
  switch (i % 4) {
    case 0: value = settle<0, 48>(value); break;
    case 1: value = settle<1, 48>(value); break;
    case 2: value = settle<2, 48>(value); break;
    default: value = settle<3, 48>(value);
  }
  out[i] = value;
}

// Mended: a thread does all four channels.
__global__ void channels_together(const float4* __restrict__ x, float4* __restrict__ out) {
  long long i = pk::thread_index();
  float4 v = x[i];
  out[i] = make_float4(settle<0, 48>(v.x), settle<1, 48>(v.y), settle<2, 48>(v.z), settle<3, 48>(v.w));
}

// Planted if neighbours have different `steps`: a warp loops for as long as its longest lane.
__global__ void integrate(const float* __restrict__ x, const int* __restrict__ steps, float* __restrict__ out) {
  long long i = pk::thread_index();
  float y = x[i];
  for (int k = steps[i]; k > 0; --k) y = fmaf(0.01f, fmaf(-y, y, 1.f), y);
  out[i] = y;
}

// Planted: after a warp has summed a row of 128, its first lane runs a long epilogue alone.
__global__ void epilogue_by_leader(const float4* __restrict__ x, float* __restrict__ out) {
  long long i = pk::thread_index();
  float mean = pk::warp_sum(sum_of(x[i])) / 128;
  if (threadIdx.x % 32 == 0) out[i / 32] = settle<1, 128>(mean);
}

// Mended: a warp sums 32 rows, and then every lane has an epilogue to run.
__global__ void epilogue_by_all(const float4* __restrict__ x, float* __restrict__ out) {
  long long row = pk::thread_index();
  int lane = threadIdx.x % 32;
  float mine = 0;
#pragma unroll 4
  for (int k = 0; k < 32; ++k) {
    float mean = pk::warp_sum(sum_of(x[(row - lane + k) * 32 + lane])) / 128;
    if (k == lane) mine = mean;
  }
  out[row] = settle<1, 128>(mine);
}

// ---- Local memory

// Planted if UNROLL is 1: the filter's ring buffer is indexed by the row, which the compiler then does not know.
template <int UNROLL>
__global__ void filter_columns(const float* x, float* out, int rows, int columns) {
  int column = pk::thread_index();
  float ring[32] = {};
#pragma unroll 1
  for (int first = 0; first < rows / UNROLL; ++first) {
    float fresh[UNROLL];  // loaded together; with __restrict__, the compiler would move them between the stores
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) fresh[k] = x[(first * UNROLL + k) * columns + column];
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      unsigned row = first * UNROLL + k;
      ring[row % 32] = fresh[k];
      float sum = 0;
#pragma unroll
      for (int age = 0; age < 32; ++age) sum += ring[(row - age) % 32] * (1.f / (1 + age));
      out[row * columns + column] = sum;
    }
  }
}

// Mixes each of a column's ROWS values with the next, `rounds` times, in registers.
template <int ROWS>
__device__ inline void mix_column(const float* __restrict__ x, float* __restrict__ out, int columns, int rounds) {
  int column = pk::thread_index();
  float v[ROWS];
#pragma unroll
  for (int k = 0; k < ROWS; ++k) v[k] = x[k * columns + column];
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int k = 0; k < ROWS; ++k) v[k] = fmaf(v[(k + 1) % ROWS], -0.03f, v[k]);
  }
#pragma unroll
  for (int k = 0; k < ROWS; ++k) out[k * columns + column] = v[k];
}

// Planted if BLOCKS is 8: the launch bounds leave 32 registers for 40 values, so they spill.
template <int BLOCKS>
__global__ void __launch_bounds__(256, BLOCKS)
    mix_bounded(const float* __restrict__ x, float* __restrict__ out, int columns, int rounds) {
  mix_column<40>(x, out, columns, rounds);
}

// Planted if KNOWN is 0: the loops over the array end at an argument, so it cannot be kept in registers.
template <int KNOWN>
__global__ void softmax_columns(const float* __restrict__ x, float* __restrict__ out, int rows, int columns) {
  const int count = KNOWN ? 48 : rows, column = pk::thread_index();
  float v[48], largest = -1e30f, sum = 0;
#pragma unroll
  for (int k = 0; k < count; ++k) largest = fmaxf(largest, v[k] = x[k * columns + column]);
#pragma unroll
  for (int k = 0; k < count; ++k) sum += v[k] = __expf(v[k] - largest);
  float scale = 1 / sum;
#pragma unroll
  for (int k = 0; k < count; ++k) out[k * columns + column] = v[k] * scale;
}

// ---- Atomics

// Planted: every warp adds its 128 values to one global address.
__global__ void total_by_warp(const float4* __restrict__ x, float* out) {
  float sum = pk::warp_sum(sum_of(x[pk::thread_index()]));
  if (threadIdx.x % 32 == 0) atomicAdd(out, sum);
}

// Sums the row blockIdx.y with one atomic for each block. Planted if there is one block for each of a few rows.
__global__ void long_row_sums(const float4* __restrict__ x, float* out, int vectors) {
  const float4* row = x + (long long)blockIdx.y * vectors;
  float sum = 0;
#pragma unroll 4
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < vectors; i += gridDim.x * blockDim.x) sum += sum_of(row[i]);
  sum = block_sum(sum);
  if (threadIdx.x == 0) atomicAdd(out + blockIdx.y, sum);
}

// Planted: every key is counted by a global atomic, and the low bins are the popular ones.
__global__ void histogram_global(const int* __restrict__ keys, int* counts) {
  atomicAdd(counts + keys[pk::thread_index()], 1);
}

// Mended: a block of any size counts its 2,048 bins in shared memory first.
__global__ void histogram_private(const int4* __restrict__ keys, int* counts, int vectors) {
  __shared__ int bins[2048];
  for (int bin = threadIdx.x; bin < 2048; bin += blockDim.x) bins[bin] = 0;
  __syncthreads();
  for (int i = pk::thread_index(); i < vectors; i += gridDim.x * blockDim.x) {
    int4 four = keys[i];
    atomicAdd(bins + four.x, 1);
    atomicAdd(bins + four.y, 1);
    atomicAdd(bins + four.z, 1);
    atomicAdd(bins + four.w, 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < 2048; bin += blockDim.x) atomicAdd(counts + bin, bins[bin]);
}

// Planted if ATOMIC: all threads add to one float in shared memory, which is a loop of compare-and-swap.
template <int ATOMIC>
__global__ void row_norms(const float4* __restrict__ x, float* __restrict__ out) {
  __shared__ float total;
  float sum = 0;
#pragma unroll
  for (int k = 0; k < 1024; k += 256) {
    float4 v = x[blockIdx.x * 1024 + k + threadIdx.x];
    sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  if (ATOMIC) {
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    atomicAdd(&total, sum);
    __syncthreads();
    sum = total;
  } else {
    sum = block_sum(sum);
  }
  if (threadIdx.x == 0) out[blockIdx.x] = sqrtf(sum);
}

// ---- Too few blocks

// Planted if LANES is 1: with a thread for each query, and 1,024 to a block, the grid covers few SMs.
template <int LANES>
__global__ void density(const float* __restrict__ queries, const float4* __restrict__ samples, float* __restrict__ out,
                        int vectors) {
  long long i = pk::thread_index() / LANES;
  float query = queries[i], sum = 0;
  auto bump = [query](float sample) { return __expf(-(query - sample) * (query - sample)); };
#pragma unroll 4
  for (int k = threadIdx.x % LANES; k < vectors; k += LANES) {
    float4 v = samples[k];
    sum += bump(v.x) + bump(v.y) + bump(v.z) + bump(v.w);
  }
  if (LANES == 32) sum = pk::warp_sum(sum);
  if (threadIdx.x % LANES == 0) out[i] = sum / (4 * vectors);
}

// ---- Low occupancy

// Planted if the launch asks for far more dynamic shared memory than the 4 KB that reversing a row needs.
__global__ void reverse_rows(const float4* __restrict__ x, float4* __restrict__ out) {
  extern __shared__ float4 row[];
  long long i = pk::thread_index();
  row[threadIdx.x] = x[i];
  __syncthreads();
  float4 v = row[255 - threadIdx.x];
  out[i] = make_float4(v.w, v.z, v.y, v.x);
}

// Planted if GENERAL: a path that this launch does not take needs so many registers that an SM holds one block.
template <int GENERAL>
__global__ void scale_or_mix(const float4* __restrict__ x, float4* __restrict__ out, int columns, int rounds) {
  if (GENERAL && rounds > 0) {
    mix_column<160>(reinterpret_cast<const float*>(x), reinterpret_cast<float*>(out), columns, rounds);
    return;
  }
  long long i = pk::thread_index();
  float4 v = x[i];
  out[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}
