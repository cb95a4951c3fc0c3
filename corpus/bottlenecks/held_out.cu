// The held-out kernels. Where a template has a flag, false gives the slow kernel and true its mended twin.

__device__ float warp_max(float value) {
  for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// A linear congruential generator, in [-1, 1).
__device__ float draw(unsigned& state) {
  state = state * 1664525u + 1013904223u;
  return __uint_as_float(0x40000000u | state >> 9) - 3.f;
}

__device__ unsigned seed_of(unsigned i) {
  i = (i ^ i >> 16) * 0x45d9f3bu;
  i = (i ^ i >> 16) * 0x45d9f3bu;
  return i ^ i >> 16;
}

// Uncoalesced: with LANES = 1 each thread walks along a row of its own. The twin gives a row to a warp.
template <int LANES>
__global__ void layer_norm(const float* x, const float* gamma, float* out, int rows, int width) {
  long long row = pk::thread_index() / LANES;
  if (row >= rows) return;
  int lane = threadIdx.x % LANES;
  x += row * width;
  out += row * width;
  float sum = 0, squares = 0;
  for (int c = lane; c < width; c += LANES) {
    sum += x[c];
    squares += x[c] * x[c];
  }
  if (LANES > 1) {
    sum = pk::warp_sum(sum);
    squares = pk::warp_sum(squares);
  }
  float mean = sum / width, scale = rsqrtf(squares / width - mean * mean + 1e-5f);
  for (int c = lane; c < width; c += LANES) out[c] = (x[c] - mean) * scale * gamma[c];
}

// Uncoalesced: threadIdx.x picks the row of the image, so a warp runs down a column.
template <bool ALONG_ROWS>
__global__ void sobel(const unsigned char* image, short* out, int side) {
  int first = blockIdx.x * blockDim.x + threadIdx.x, second = blockIdx.y * blockDim.y + threadIdx.y;
  int row = ALONG_ROWS ? second : first, col = ALONG_ROWS ? first : second;
  if (row >= side || col >= side) return;
  int pitch = side + 2;  // the image has a border
  const unsigned char *up = image + row * pitch + col, *level = up + pitch, *down = level + pitch;
  int dx = up[2] - up[0] + 2 * (level[2] - level[0]) + down[2] - down[0];
  int dy = down[0] - up[0] + 2 * (down[1] - up[1]) + down[2] - up[2];
  out[row * side + col] = abs(dx) + abs(dy);
}

// Bank conflicts: the strides of Blelloch's tree are powers of two. The twin skips a word in every 32.
template <bool PADDED>
__global__ void exclusive_scan(const int* x, int* out) {
  constexpr int N = 2048;
  __shared__ int tree[N + N / 32];
  auto at = [](int i) { return PADDED ? i + (i >> 5) : i; };
  int base = blockIdx.x * N, t = threadIdx.x;
#pragma unroll
  for (int i = 0; i < N; i += 256) tree[at(i + t)] = x[base + i + t];
#pragma unroll
  for (int stride = 1; stride < N; stride *= 2) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < N / (2 * stride); first += 256) {
      int right = 2 * stride * (first + t + 1) - 1;
      if (right < N) tree[at(right)] += tree[at(right - stride)];
    }
  }
  if (t == 0) tree[at(N - 1)] = 0;
#pragma unroll
  for (int stride = N / 2; stride > 0; stride /= 2) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < N / (2 * stride); first += 256) {
      int right = 2 * stride * (first + t + 1) - 1;
      if (right < N) {
        int left = tree[at(right - stride)], before = tree[at(right)];
        tree[at(right - stride)] = before;
        tree[at(right)] = before + left;
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; i += 256) out[base + i + t] = tree[at(i + t)];
}

// Bank conflicts: each lane reads its own centroid from rows of 32 floats. The twin's PITCH is 33.
template <int PITCH>
__global__ void distances(const float* points, const float* centroids, float* out, int count, int dims) {
  __shared__ float p[16][32], c[32][PITCH];
  int tx = threadIdx.x, ty = threadIdx.y, point = blockIdx.x * 16 + ty, first = blockIdx.y * 32;
  float sum = 0;
  for (int d = 0; d < dims; d += 32) {
    p[ty][tx] = points[point * dims + d + tx];
    c[ty][tx] = centroids[(first + ty) * dims + d + tx];
    c[ty + 16][tx] = centroids[(first + ty + 16) * dims + d + tx];
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
      float gap = p[ty][k] - c[tx][k];
      sum += gap * gap;
    }
    __syncthreads();
  }
  out[point * count + first + tx] = sum;
}

// Bank conflicts, two-way: a decimating filter's lanes read every other double. The twin parts the phases.
template <bool POLYPHASE>
__global__ void decimate(const double* signal, const double* taps, double* out, int factor) {
  constexpr int TAPS = 32, PITCH = 256 + TAPS + 8;  // for each phase, of which there are at most two
  __shared__ double tile[2 * PITCH], weights[2 * TAPS];
  int t = threadIdx.x;
  signal += blockIdx.x * 256 * factor;
  for (int i = t; i < (256 + TAPS) * factor; i += 256)
    tile[POLYPHASE ? i % factor * PITCH + i / factor : i] = signal[i];
  if (t < TAPS * factor) weights[t] = taps[t];
  __syncthreads();
  double sum = 0;
  for (int phase = 0; phase < factor; ++phase)
#pragma unroll
    for (int k = 0; k < TAPS; ++k)
      sum += weights[phase * TAPS + k] * tile[POLYPHASE ? phase * PITCH + t + k : (t + k) * factor + phase];
  out[blockIdx.x * 256 + t] = sum;
}

// Divergence: a warp holds paths of two models, and runs both. The twin's paths are ordered by model.
__global__ void price_paths(const int* order, const bool* is_rate, float* out, int steps) {
  int path = order[pk::thread_index()];
  unsigned state = seed_of(path);
  float value = 1, total = 0;
  if (is_rate[path]) {
    for (int s = 0; s < steps; ++s) {
      value += 0.02f * (1.1f - value) + 0.03f * fabsf(value) * draw(state);
      total += __expf(-value);
    }
  } else {
    for (int s = 0; s < steps; ++s) {
      value *= __expf(0.0001f + 0.02f * draw(state));
      total += fmaxf(value - 0.9f, 0.f);
    }
  }
  out[path] = total / steps;
}

// Divergence: each sample waits for the warp's unluckiest lane. The twin has one loop, in which no lane waits.
template <bool ONE_LOOP>
__global__ void sample_ball(float* out, int samples) {
  unsigned state = seed_of(pk::thread_index());
  auto squared_radius = [&] {
    float sum = 0;
    for (int d = 0; d < 4; ++d) {
      float x = draw(state);
      sum = fmaf(x, x, sum);
    }
    return sum;
  };
  float total = 0;
  if (ONE_LOOP) {
    for (int taken = 0; taken < samples;) {
      float r2 = squared_radius(), density = __expf(-r2);
      total += r2 < 1 ? density : 0.f;
      taken += r2 < 1;
    }
  } else {
    for (int taken = 0; taken < samples; ++taken) {
      float r2;
      do r2 = squared_radius();
      while (r2 >= 1);
      total += __expf(-r2);
    }
  }
  out[pk::thread_index()] = total / samples;
}

__device__ float supersample(int pixel, int samples) {
  unsigned state = seed_of(pixel);
  float sum = 0;
  for (int s = 0; s < samples; ++s) {
    float u = fmaf(draw(state), 0.5f, pixel % 2048), v = fmaf(draw(state), 0.5f, pixel / 2048);
    sum += fabsf(__sinf(0.05f * u) * __cosf(0.07f * v));
  }
  return sum / samples;
}

// Divergence: only the scattered pixels that are marked take more samples. The twin first queues them.
template <bool QUEUED>
__global__ void antialias(const bool* marked, const float* image, float* out, int samples) {
  constexpr int PIXELS = 2048;
  __shared__ int queue[PIXELS], length;
  if (QUEUED) {
    if (threadIdx.x == 0) length = 0;
    __syncthreads();
  }
  for (int i = threadIdx.x; i < PIXELS; i += blockDim.x) {
    int pixel = blockIdx.x * PIXELS + i;
    if (!marked[pixel]) out[pixel] = image[pixel];
    else if (QUEUED) queue[atomicAdd(&length, 1)] = pixel;
    else out[pixel] = supersample(pixel, samples);
  }
  if (QUEUED) {
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += blockDim.x) out[queue[i]] = supersample(queue[i], samples);
  }
}

// Local memory: k is known only at run time, so the best scores cannot be in registers. The twin fixes K.
template <int K>
__global__ void top_k(const __half* scores, float* out, int queries, int candidates, int k) {
  if (K > 0) k = K;
  int query = pk::thread_index();
  float best[32];
  for (int j = 0; j < k; ++j) best[j] = -1e30f;
  for (int c = 0; c < candidates; ++c) {
    float score = __half2float(scores[c * queries + query]);
    for (int j = 0; j < k; ++j) {
      float held = best[j];
      best[j] = fmaxf(held, score);
      score = fminf(held, score);
    }
  }
  for (int j = 0; j < k; ++j) out[j * queries + query] = best[j];
}

__device__ unsigned rotate(unsigned x, int bits) { return x << bits | x >> (32 - bits); }

// Local memory: SHA-1's schedule of 80 words is filled by a loop that is not unrolled.
template <bool UNROLLED>
__global__ void sha1(const int* messages, int* digests, int count) {
  int message = pk::thread_index();
  unsigned w[80];
#pragma unroll
  for (int i = 0; i < 16; ++i) w[i] = messages[i * count + message];
#pragma unroll(UNROLLED ? 64 : 1)
  for (int i = 16; i < 80; ++i) w[i] = rotate(w[i - 3] ^ w[i - 8] ^ w[i - 14] ^ w[i - 16], 1);
  unsigned a = 0x67452301, b = 0xefcdab89, c = 0x98badcfe, d = 0x10325476, e = 0xc3d2e1f0;
#pragma unroll
  for (int i = 0; i < 80; ++i) {
    unsigned mixed = i < 20   ? ((b & c) | (~b & d)) + 0x5a827999
                     : i < 40 ? (b ^ c ^ d) + 0x6ed9eba1
                     : i < 60 ? ((b & c) | (b & d) | (c & d)) + 0x8f1bbcdc
                              : (b ^ c ^ d) + 0xca62c1d6;
    unsigned next = rotate(a, 5) + mixed + e + w[i];
    e = d, d = c, c = rotate(b, 30), b = a, a = next;
  }
  digests[message] = a + 0x67452301;  // the first word is enough for a search
}

// Local memory: each thread indexes its own scaled copy of a 4-bit code book. The twin shares one book.
template <bool SHARED>
__global__ void dequantize(const int* packed, const float* scales, const float* book, __nv_bfloat16* out) {
  __shared__ float common[16];
  float own[16];
  int i = pk::thread_index();
  unsigned codes = packed[i];
  float scale = scales[i / 8];
  if (SHARED) {
    if (threadIdx.x < 16) common[threadIdx.x] = book[threadIdx.x];
    __syncthreads();
  } else {
    for (int j = 0; j < 16; ++j) own[j] = book[j] * scale;
  }
  pk::Vec<__nv_bfloat16, 8> values;
  for (int j = 0; j < 8; ++j) {
    int code = codes >> 4 * j & 15;
    values.at[j] = __float2bfloat16(SHARED ? common[code] * scale : own[code]);
  }
  reinterpret_cast<pk::Vec<__nv_bfloat16, 8>*>(out)[i] = values;
}

// Atomics: each warp ends with one on the same word. The twin's grid is small, so that a warp reads more first.
__global__ void abs_max(const float4* x, float* out, int count) {
  float largest = 0;
  for (long long i = pk::thread_index(); i < count; i += pk::thread_count()) {
    float4 v = x[i];
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
  }
  largest = warp_max(largest);
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(out), __float_as_int(largest));
}

// Atomics: one for each entry of a sparse matrix that is sorted by row. The twin first sums a warp's runs.
template <bool SEGMENTED>
__global__ void coo_product(const int* rows, const int* cols, const double* values, const double* x, double* out) {
  int i = pk::thread_index(), lane = threadIdx.x % 32, row = rows[i];
  double sum = values[i] * x[cols[i]];
  if (SEGMENTED) {
    for (int step = 1; step < 32; step *= 2) {
      double other = __shfl_down_sync(~0u, sum, step);
      int other_row = __shfl_down_sync(~0u, row, step);
      sum += lane + step < 32 && other_row == row ? other : 0.0;
    }
    int previous = __shfl_up_sync(~0u, row, 1);
    if (lane > 0 && previous == row) return;
  }
  atomicAdd(&out[row], sum);
}

// Too few blocks: blocks of 1,024 bodies reach about half of the SMs. The twin's blocks are small.
__global__ void __launch_bounds__(1024) gravity(const float4* bodies, const float4* sources, float4* out, int count) {
  __shared__ float4 tile[512];
  float4 body = bodies[pk::thread_index()], pull = make_float4(0, 0, 0, 0);
  for (int first = 0; first < count; first += 512) {
    for (int j = threadIdx.x; j < 512; j += blockDim.x) tile[j] = sources[first + j];
    __syncthreads();
#pragma unroll 8
    for (int j = 0; j < 512; ++j) {
      float4 source = tile[j];
      float dx = source.x - body.x, dy = source.y - body.y, dz = source.z - body.z;
      float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
      float weight = source.w * inverse * inverse * inverse;
      pull.x += weight * dx, pull.y += weight * dy, pull.z += weight * dz;
    }
    __syncthreads();
  }
  out[pk::thread_index()] = pull;
}

// Too few blocks: a small covariance matrix has few tiles. The twin also splits the samples, along the grid's z.
__global__ void covariance(const float* x, float* out, int samples, int features) {
  __shared__ float left[16][16], right[16][16];
  int tx = threadIdx.x, ty = threadIdx.y;
  float sum = 0;
  for (int sample = blockIdx.z * 16 + ty; sample < samples; sample += gridDim.z * 16) {
    left[ty][tx] = x[sample * features + blockIdx.y * 16 + tx];
    right[ty][tx] = x[sample * features + blockIdx.x * 16 + tx];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += left[k][ty] * right[k][tx];
    __syncthreads();
  }
  atomicAdd(&out[(blockIdx.y * 16 + ty) * features + blockIdx.x * 16 + tx], sum);
}

// Low occupancy: the row's buffer has room for the longest row that is allowed. The twin's fits this row.
template <int CAPACITY>
__global__ void softmax(const __half* x, float* out, int width) {
  __shared__ float row[CAPACITY], maxima[4], sums[4];
  int t = threadIdx.x, base = blockIdx.x * width;
  float largest = -1e30f, sum = 0;
  for (int c = t; c < width; c += 128) {
    row[c] = __half2float(x[base + c]);
    largest = fmaxf(largest, row[c]);
  }
  largest = warp_max(largest);
  if (t % 32 == 0) maxima[t / 32] = largest;
  __syncthreads();
  largest = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  for (int c = t; c < width; c += 128) sum += row[c] = __expf(row[c] - largest);
  sum = pk::warp_sum(sum);
  if (t % 32 == 0) sums[t / 32] = sum;
  __syncthreads();
  float scale = 1 / (sums[0] + sums[1] + sums[2] + sums[3]);
  for (int c = t; c < width; c += 128) out[base + c] = row[c] * scale;
}

// Low occupancy: an SM holds at most 32 blocks, and these have one warp each. The twin's have eight.
__global__ void discounted_returns(const float* rewards, float* out, int episodes, int steps) {
  int episode = pk::thread_index();
  float value = 0;
  for (int s = steps - 1; s >= 0; --s) {
    value = rewards[s * episodes + episode] + 0.99f * value;
    out[s * episodes + episode] = value;
  }
}

// Low occupancy: an option that is switched off still claims its registers. The twin is compiled without it.
template <bool PLAIN_ONLY>
__global__ void calibrate(const float* bands, const float* gains, float* out, int pixels, bool normalize) {
  constexpr int BANDS = 128;
  int pixel = pk::thread_index();
  if (!PLAIN_ONLY && normalize) {
    float spectrum[BANDS], squares = 0;
#pragma unroll
    for (int b = 0; b < BANDS; ++b) {
      spectrum[b] = bands[b * pixels + pixel] * gains[b];
      squares += spectrum[b] * spectrum[b];
    }
#pragma unroll
    for (int b = 0; b < BANDS; ++b) out[b * pixels + pixel] = spectrum[b] * rsqrtf(squares);
  } else {
#pragma unroll 4
    for (int b = 0; b < BANDS; ++b) out[b * pixels + pixel] = bands[b * pixels + pixel] * gains[b];
  }
}
