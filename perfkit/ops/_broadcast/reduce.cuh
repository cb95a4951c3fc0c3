// A formula with sums, and perhaps full-size outputs beside them, in one pass over its inputs.
//
// A block is KEEPERS outputs by LANES threads that share each one's sum. A sum is also
// split over the CLUSTER blocks of a cluster, and over gridDim.y, whose parts a second launch adds.
// Every addition has a fixed place, so the result is the same bit for bit in each run.
#pragma once
#include "operand.cuh"
#include "perfkit_cluster.cuh"

namespace broadcast {

constexpr int SUMS = count_roles(OPERANDS, SUM, SUM);
constexpr unsigned VALUES = KEEPERS * KEEP;        // a block's outputs, for each sum
constexpr unsigned APART = COLUMNS ? KEEPERS : 1;  // from one thread to the next that shares its sum
constexpr unsigned IN_WARP = APART >= 32 ? 1 : LANES < 32 / APART ? LANES : 32 / APART;
constexpr unsigned WARPS = LANES / IN_WARP;        // that share a sum

// Elements from `where` to the next aligned vector.
__device__ inline Index head_of(const Offsets& where) { return (0 - where.at[0]) % WIDTH; }

// Adds every `step`-th vector, from the `first`, to this thread's sums.
template <typename F, typename... Operands>
__device__ void accumulate(const Layout& layout, Offsets base, Index first, Index step, F& formula,
                           Operands&... operands) {
  constexpr int ALONG = COLUMNS ? 1 : WIDTH;
  Index count = layout.summed / ALONG;

  // A ragged row has up to WIDTH - 1 loose elements before its aligned vectors, and as many after them.
  Index edge = first, edges = !RAGGED ? 0 : 2 * WIDTH * (SUMMED == 1 ? 1 : layout.size[0].divide(layout.summed));
  Offsets loose = {};
  auto load_edge = [&] {
    if (edge >= edges) return false;
    Offsets row = locate<1, SUMMED>(layout, edge / (2 * WIDTH), base);
    Index head = head_of(row), e = edge % (2 * WIDTH);
    Index j = e < WIDTH ? e : layout.row - (layout.row - head) % WIDTH + e - WIDTH;
    if (j >= (e < WIDTH ? head : layout.row)) return false;
    loose = advance(row, j, layout.step());
    (operands.load_single(loose), ...);
    return true;
  };
  bool edge_loaded = load_edge();  // now, so that it is in flight beside the vectors

#pragma unroll 1
  for (Index next = first; next < count; next += UNROLL * step) {
    Slot slots[UNROLL];
    bool real[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      // Also for u = 0, where it always holds: without that branch, ptxas moves each later load down to its use.
      real[u] = next + u * step < count;
      Index i = (real[u] ? next + u * step : next) * ALONG;
      Offsets where = locate<0, SUMMED>(layout, i, base);
      if constexpr (RAGGED) {
        Index head = head_of(where), j = SUMMED == 1 ? i : i - layout.size[0].divide(i) * layout.size[0].count;
        bool fits = j + head + WIDTH <= layout.row;
        where = advance(where, fits ? head : head - WIDTH, layout.step());
        real[u] &= fits;
      }
      slots[u] = {where, {}, WIDTH};
      (operands.load(u, slots[u], layout.step()), ...);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
      if (real[u]) apply(formula, u, slots[u], operands...);
  }

#pragma unroll 1
  for (; edge < edges; edge += step, edge_loaded = load_edge())
    if (edge_loaded) apply_single(formula, loose, operands...);
}

// Calls `action(operand, s)` for the s-th operand that is a sum.
template <int I, typename T, typename F> __device__ void if_sum(Operand<I, T>& operand, F action) {
  if constexpr (Operand<I, T>::role == SUM) action(operand, count_roles(I, SUM, SUM));
}

template <int I, typename T> __device__ void write_sum(Operand<I, T>& operand, Index at, Acc total) {
  operand.data[at] = T(total);
}

template <int I, typename T> __device__ void write_sums(Operand<I, T>& operand, Index at) {
  pk::Vec<T, KEEP> totals;
#pragma unroll
  for (int e = 0; e < KEEP; e++) totals.at[e] = T(operand.sum[e]);
  *reinterpret_cast<pk::Vec<T, KEEP>*>(operand.data + at) = totals;
}

template <typename F, typename... Operands>
__device__ void reduce(const Layout& layout, F& formula, Operands&... operands) {
  auto each_sum = [&](auto action) { (if_sum(operands, action), ...); };
  unsigned thread = threadIdx.x, part = SPLIT ? blockIdx.y : 0, parts = SPLIT ? gridDim.y : 1;
  __builtin_assume(thread < KEEPERS * LANES);
  unsigned lane = COLUMNS ? thread / KEEPERS : thread % LANES, keeper = COLUMNS ? thread % KEEPERS : thread / LANES;
  Index block_start = Index(blockIdx.x / CLUSTER) * VALUES, mine = block_start + keeper * KEEP;
  Index part_start = part * layout.kept;

  __shared__ pk::ClusterInbox<Acc, CLUSTER, (CLUSTER > 1 ? SUMS * VALUES : 1)> inbox;
  if constexpr (CLUSTER > 1) inbox.open();

  if (KEEPERS == 1 || mine < layout.kept) {
    Index first = Index(part * CLUSTER + inbox.rank()) * LANES + lane;
    Index step = Index(parts) * CLUSTER * LANES;
    accumulate(layout, locate<SUMMED, RANK>(layout, mine), first, step, formula, operands...);
  }

  // First the lanes that share a warp.
  each_sum([&](auto& out, int) {
#pragma unroll
    for (int e = 0; e < KEEP; e++) out.sum[e] = pk::warp_sum<IN_WARP, APART>(out.sum[e]);
  });
  bool leads = lane % IN_WARP == 0;

  if constexpr (WARPS == 1 && CLUSTER == 1) {
    if (leads && mine < layout.kept) each_sum([&](auto& out, int) { write_sums(out, part_start + mine); });
  } else {
    // Then the block's warps, through shared memory.
    __shared__ Acc scratch[SUMS][WARPS][VALUES];
    if (leads)
      each_sum([&](auto& out, int s) {
#pragma unroll
        for (int e = 0; e < KEEP; e++) scratch[s][lane / IN_WARP][keeper * KEEP + e] = out.sum[e];
      });
    __syncthreads();
    if constexpr (CLUSTER > 1) inbox.wait_until_open();

    auto finish = [&](auto& out, unsigned v, Acc total) {
      if (KEEPERS == 1 || block_start + v < layout.kept) write_sum(out, part_start + block_start + v, total);
    };
    for (unsigned v = thread; v < VALUES; v += KEEPERS * LANES)
      each_sum([&](auto& out, int s) {
        Acc total = pk::add_up<WARPS, VALUES>(&scratch[s][0][v]);
        if constexpr (CLUSTER > 1)
          inbox.send(s * VALUES + v, total);
        else
          finish(out, v, total);
      });

    // Then the cluster's blocks.
    if constexpr (CLUSTER > 1) {
      if (!inbox.received()) return;
      for (unsigned v = thread; v < VALUES; v += KEEPERS * LANES)
        each_sum([&](auto& out, int s) {
          finish(out, v, pk::add_up<CLUSTER, SUMS * VALUES>(&inbox.from[0][s * VALUES + v]));
        });
    }
  }
}

}  // namespace broadcast
