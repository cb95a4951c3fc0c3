// The formula out = in. With a smaller input that is an expansion, and with a smaller output it is a sum.
#include "broadcast.cuh"

template <typename In, typename Out>
__global__ void PK_BROADCAST expand_or_sum(const In* in_data, Out* out_data, broadcast::Layout layout) {
  broadcast::Operand<0, In> in(in_data);
  broadcast::Operand<1, Out> out(out_data);
  broadcast::run(layout, [&] { out.value = in.value; }, in, out);
}
