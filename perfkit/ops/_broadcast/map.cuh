// A formula with no sums. Threads take aligned vectors of the flat output, wherever its rows begin.
#pragma once
#include "operand.cuh"

namespace broadcast {

template <typename F, typename... Operands>
__device__ void map(const Layout& layout, F& formula, Operands&... operands) {
  Index vectors = layout.kept / WIDTH;
  Index first = Index(blockIdx.x) * KEEPERS * UNROLL + threadIdx.x;

  bool has_tail = RAGGED && blockIdx.x == 0 && threadIdx.x < layout.kept % WIDTH;
  Offsets tail = {};
  if (has_tail) {
    tail = locate<0, RANK>(layout, vectors * WIDTH + threadIdx.x);
    (operands.load_single(tail), ...);
  }

  // All loads are issued before any is used. One past the end repeats the last, which needs no branch.
  Slot slots[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    Index i = min(first + u * KEEPERS, vectors - 1) * WIDTH;
    slots[u] = {locate<0, RANK>(layout, i), {}, WIDTH};
    slots[u].first.at[0] = i;
    if constexpr (RAGGED) {
      slots[u].last = locate<0, RANK>(layout, i + WIDTH - 1);
      if (RANK > 1) slots[u].in_row = (layout.size[0].divide(i) + 1) * layout.size[0].count - i;
    }
    (operands.load(u, slots[u], layout.step()), ...);
  }
#pragma unroll
  for (int u = 0; u < UNROLL; u++)
    if (first + u * KEEPERS < vectors) apply(formula, u, slots[u], operands...);

  if (has_tail) apply_single(formula, tail, operands...);
}

}  // namespace broadcast
