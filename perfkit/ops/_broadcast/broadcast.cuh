// What a broadcast kernel includes. It wraps its pointers as Operands, and hands `run` its formula.
#pragma once

#if SUMMED
#include "reduce.cuh"
#else
#include "map.cuh"
#endif

#if CLUSTER > 1
#define PK_BROADCAST __launch_bounds__(KEEPERS * LANES) PK_CLUSTER_DIMS(CLUSTER)
#else
#define PK_BROADCAST __launch_bounds__(KEEPERS * LANES)
#endif

namespace broadcast {

template <typename F, typename... Operands>
__device__ void run(const Layout& layout, F formula, Operands&... operands) {
#if SUMMED
  reduce(layout, formula, operands...);
#else
  map(layout, formula, operands...);
#endif
}

}  // namespace broadcast
