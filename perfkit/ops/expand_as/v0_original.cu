// Rung 0: the obvious kernels, with one thread for each element of the result.
// That suits the forward pass, whose result is large. The backward's result may be 16 numbers,
// and then 16 threads do all the work on a GPU that can run a quarter of a million.
#include "strided.cuh"

template <typename T> __global__ void expand_by_division(const T* x, T* out, Strided where) {
  long long i = pk::thread_index();
  if (i < where.count) out[i] = x[where.offset(i)];
}

template <typename T> __global__ void sum_thread_per_output(const T* grad, T* out, Strided kept, Strided summed) {
  long long output = pk::thread_index();
  if (output >= kept.count) return;
  const T* terms = grad + kept.offset(output);

  pk::Acc<T> sum = 0;
  for (long long i = 0; i < summed.count; i++) sum += pk::Acc<T>(terms[summed.offset(i)]);
  out[output] = T(sum);
}
