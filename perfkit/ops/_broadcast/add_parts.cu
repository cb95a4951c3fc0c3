// The second launch of a sum that was split among blocks. `total` is smaller than `parts`, so it gets their sum.
#include "broadcast.cuh"

template <typename Part, typename Total>
__global__ void PK_BROADCAST add_parts(const Part* parts_data, Total* total_data, broadcast::Layout layout) {
  broadcast::Operand<0, Part> part(parts_data);
  broadcast::Operand<1, Total> total(total_data);
  broadcast::run(layout, [&] { total.value = part.value; }, part, total);
}
