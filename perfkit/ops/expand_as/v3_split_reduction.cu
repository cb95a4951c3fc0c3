// v3: several blocks share each sum. A block runs on one SM, so with 16 sums v2 used 16 of a hundred or so SMs.
// This is the drop-in, so it is compiled for each pattern of broadcasts. Here is only the formula, out = in.
// broadcast.cuh has the loops: with a smaller input they expand it, and with a smaller output they sum into it.
#include "../_broadcast/broadcast.cuh"

template <typename In, typename Out>
__global__ void PK_BROADCAST expand_or_sum(const In* in_data, Out* out_data, broadcast::Layout layout) {
  broadcast::Operand<0, In> in(in_data);
  broadcast::Operand<1, Out> out(out_data);
  broadcast::run(layout, [&] { out.value = in.value; }, in, out);
}
