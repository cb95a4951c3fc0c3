// Expand a row, or sum rows into one, when its length is no multiple of a vector's.
//
// Such rows start at every alignment, so a vector holds other columns in each. But the pattern repeats after
// PERIOD rows. A thread that steps by whole periods sees the same columns every time, and keeps them in registers.
#include "perfkit_cluster.cuh"
#include "size.cuh"

using broadcast::Index;
using broadcast::Size;

// Dimensions from the innermost outwards. There is always one, which may have length 1.
template <int RANK> struct Dims {
  struct { Size size; Index stride; } dim[RANK];

  __device__ Index offset(Index i) const {
    Index offset = 0;
#pragma unroll
    for (int d = 0; d < RANK - 1; d++) offset += dim[d].size.peel(i) * dim[d].stride;
    return offset + i * dim[RANK - 1].stride;
  }
};

// A slab is a run of equal rows in the output.
struct Slabs {
  Index threads, count, length, step;  // of the launch; of the slabs; of one; between the input's columns
  Size row, cycle, chunks;             // a cycle is some periods, in vectors, and a chunk is UNROLL cycles
  Dims<OUTER> input;                   // from a slab to its row in the input
};

template <typename T> __global__ void __launch_bounds__(THREADS) expand_odd_rows(const T* in, T* out, Slabs slabs) {
  Index slab = blockIdx.x * THREADS + threadIdx.x;
  if (slab >= slabs.threads) return;
  Index phase = slabs.cycle.peel(slab), chunk = slabs.chunks.peel(slab);
  Index start = slab * slabs.length, head = start % ALIGN;  // so that a warp's stores fill whole sectors

  pk::Vec<T, WIDTH> held;
  auto fill = [&](Index slab, Index column, int from) {
    const T* row = in + slabs.input.offset(slab);
#pragma unroll
    for (int e = 0; e < WIDTH; e++) {
      if (e >= from) held.at[e] = __ldg(row + column * slabs.step);
      column = column + 1 == slabs.row.count ? 0 : column + 1;
    }
  };
  Index ahead = phase * WIDTH + ALIGN * slabs.row.count - head, column = slabs.row.peel(ahead);
  fill(slab, column, 0);

  // A vector is stored by the slab in which it begins. `first` wraps round for one that begins before.
  Index inside = 0;  // of the vector that runs over the slab's end, if it is this thread's
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    Index first = ((chunk * UNROLL + u) * slabs.cycle.count + phase) * WIDTH - head;
    if (first <= slabs.length - WIDTH) pk::store_as(out + (start + first), held);
    else if (first < slabs.length) inside = slabs.length - first;
  }
  if (!inside) return;
  T* last = out + (start + slabs.length - inside);
  if (slab + 1 < slabs.count) return fill(slab + 1, column, inside), pk::store_as(last, held);
#pragma unroll
  for (int e = 0; e < WIDTH; e++)
    if (e < inside) last[e] = held.at[e];
}

// The input is dense, and a slab is a run of its rows that go into one sum. Strides are counted in rows.
struct Sums {
  Index elements, outputs, row, rows, terms;  // `rows` of a slab; `terms` are the periods of all of a sum's slabs
  Size tiles, periods;                        // of a row; of a slab
  Dims<OUTER> kept;
  Dims<SUMMED> summed;
};

#if CLUSTER > 1
#define PK_SUM_BOUNDS __launch_bounds__(THREADS) PK_CLUSTER_DIMS(CLUSTER)
#else
#define PK_SUM_BOUNDS __launch_bounds__(THREADS)
#endif

// A block sums TILE columns. Its threads are LANES rows by the aligned vectors that cover those columns.
template <typename In, typename Out> __global__ void PK_SUM_BOUNDS sum_odd_rows(const In* in, Out* out, Sums sums) {
  using Acc = pk::Acc<In>;
  constexpr int VECTORS = THREADS / LANES;
  __shared__ pk::ClusterInbox<Acc, CLUSTER, TILE> inbox;
  if constexpr (CLUSTER > 1) inbox.open();

  Index kept = blockIdx.x / CLUSTER, first_column = sums.tiles.peel(kept) * TILE;
  Index columns = min(Index(TILE), sums.row - first_column), first_row = sums.kept.offset(kept);
  Index vector = threadIdx.x % VECTORS, lane = threadIdx.x / VECTORS, phase = lane % PERIOD;
  Index column = vector * WIDTH - (phase * sums.row + first_column) % WIDTH;  // in the tile; may wrap round
  Index first = ((blockIdx.y * CLUSTER + inbox.rank()) * LANES + lane) / PERIOD;
  Index step = gridDim.y * CLUSTER * LANES / PERIOD;

  Acc sum[WIDTH] = {};
  bool has_tail = false;  // the tensor's last elements, which fill no vector
  if (int(column) >= int(columns)) first = sums.terms;
#pragma unroll 1
  for (Index next = first; next < sums.terms; next += UNROLL * step) {
    uint4 words[UNROLL];
    bool real[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      Index slab = next + u * step, period = sums.periods.peel(slab);
      Index start = first_row + sums.summed.offset(slab), row = period * PERIOD + (phase - start) % PERIOD;
      Index at = (start + row) * sums.row + first_column + column;
      real[u] = next + u * step < sums.terms && row < sums.rows;
      has_tail |= real[u] && at + WIDTH > sums.elements;
      real[u] &= at + WIDTH <= sums.elements;
      words[u] = __ldg(reinterpret_cast<const uint4*>(in + (real[u] ? at : 0)));
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
      if (real[u]) {
        pk::Vec<In, WIDTH> terms;
        memcpy(&terms, &words[u], sizeof terms);
#pragma unroll
        for (int e = 0; e < WIDTH; e++) sum[e] += Acc(terms.at[e]);
      }
  }
  if (has_tail) {
#pragma unroll
    for (int e = 0; e < WIDTH; e++)
      if (e < sums.elements % WIDTH) sum[e] += Acc(in[sums.elements / WIDTH * WIDTH + e]);
  }

  // Columns outside the tile were summed only because they share a vector with it.
  __shared__ Acc scratch[LANES][TILE | 1];
#pragma unroll
  for (int e = 0; e < WIDTH; e++)
    if (column + e < TILE) scratch[lane][column + e] = sum[e];
  __syncthreads();
  if constexpr (CLUSTER > 1) inbox.wait_until_open();

  Out* totals = out + blockIdx.y * sums.outputs + kept * sums.row + first_column;
  for (Index c = threadIdx.x; c < TILE; c += THREADS) {
    Acc total = pk::add_up<LANES, TILE | 1>(&scratch[0][c]);
    if constexpr (CLUSTER > 1)
      inbox.send(c, total);
    else if (c < columns)
      totals[c] = Out(total);
  }
  if constexpr (CLUSTER > 1) {
    if (!inbox.received()) return;
    for (Index c = threadIdx.x; c < columns; c += THREADS)
      totals[c] = Out(pk::add_up<CLUSTER, TILE>(&inbox.from[0][c]));
  }
}
