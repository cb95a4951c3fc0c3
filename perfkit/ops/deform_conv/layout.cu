// Up to four copies between layouts and dtypes, or fills with zeros, in one launch. layout.py plans them.
#include "../_broadcast/size.cuh"

// A thread moves a patch: READ elements that are neighbours in the source, by WRITE that are in the destination.
// So it transposes in its registers. If the same ones are neighbours in both, the patch is a single vector.
enum Kind { ZEROS, STRAIGHT, CROSSED };

template <Kind KIND, typename From, typename To, int READ, int WRITE, int RANK> struct Copy {
  unsigned blocks, threads, limit;
  broadcast::Size sizes[RANK];
  unsigned reaches[RANK];  // one dimension is cut in two, and these tell the threads that are past its end
  long long from_strides[RANK], to_strides[RANK], from_row, to_row;

  __device__ void run(const void* source, void* destination, unsigned block) const {
    unsigned i = block * blockDim.x + threadIdx.x, reach = 0;
    if (i >= threads) return;
    long long from_at = 0, to_at = 0;
#pragma unroll
    for (int d = 0; d < RANK; d++) {
      unsigned place = d == RANK - 1 ? i : sizes[d].peel(i);
      from_at += place * from_strides[d], to_at += place * to_strides[d], reach += place * reaches[d];
    }
    if (reach >= limit) return;

    constexpr int LOADS = KIND == CROSSED ? WRITE : 1, STORES = KIND == CROSSED ? READ : 1;
    pk::Vec<From, READ> rows[LOADS];
#pragma unroll
    for (int r = 0; r < LOADS && KIND != ZEROS; r++)
      rows[r] = pk::load_as<pk::Vec<From, READ>>(static_cast<const From*>(source) + from_at + r * from_row);
#pragma unroll
    for (int s = 0; s < STORES; s++) {
      pk::Vec<To, WRITE> row;
#pragma unroll
      for (int e = 0; e < WRITE; e++)
        row.at[e] = KIND == ZEROS ? To(0.0f) : convert(KIND == CROSSED ? rows[e % LOADS].at[s] : rows[0].at[e % READ]);
      pk::store_as(static_cast<To*>(destination) + to_at + s * to_row, row);
    }
  }

  __device__ static To convert(To same) { return same; }
  template <typename Other> __device__ static To convert(Other other) { return To(pk::Acc<Other>(other)); }
};

struct Copies {
  Copy<COPY0> a;
  Copy<COPY1> b;
  Copy<COPY2> c;
  Copy<COPY3> d;
};

__global__ void __launch_bounds__(256) change_layouts(const void* from_a, void* to_a, const void* from_b, void* to_b,
                                                      const void* from_c, void* to_c, const void* from_d, void* to_d,
                                                      Copies copies) {
  unsigned block = blockIdx.x;
  if (COUNT == 1 || block < copies.a.blocks) return copies.a.run(from_a, to_a, block);
  block -= copies.a.blocks;
  if (COUNT == 2 || block < copies.b.blocks) return copies.b.run(from_b, to_b, block);
  block -= copies.b.blocks;
  if (COUNT == 3 || block < copies.c.blocks) return copies.c.run(from_c, to_c, block);
  copies.d.run(from_d, to_d, block - copies.c.blocks);
}
