// Sends values from the blocks of a cluster to the shared memory of one of them (compute capability 9.0).
// That combines the parts of a reduction without a second launch or a trip through global memory.
#pragma once

#ifdef __CUDACC__
#define PK_CLUSTER_DIMS(blocks) __cluster_dims__(blocks, 1, 1)
#else
#define PK_CLUSTER_DIMS(blocks)
#endif

namespace pk {

// Declare it __shared__, in a kernel marked PK_CLUSTER_DIMS(BLOCKS). Every thread calls `open` at the start
// and later `wait_until_open`; some then `send`; and every thread calls `received`.
template <typename A, int BLOCKS, int COUNT> struct ClusterInbox {
  A from[BLOCKS][COUNT];
  unsigned long long barrier;

  __device__ static unsigned rank() { return blockIdx.x % BLOCKS; }

#ifdef __CUDACC__
  // Each block must go on to send all COUNT values, or the receiver waits for ever.
  __device__ void open() {
    if (rank() == 0 && threadIdx.x == 0 && threadIdx.y == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(local(&barrier)) : "memory");
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(local(&barrier)),
                   "r"(unsigned(BLOCKS * COUNT * sizeof(A)))
                   : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ void wait_until_open() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  // An asynchronous store signals the receiver by itself. A plain one would need a fence, and a fence
  // waits for all of the thread's earlier stores to global memory.
  __device__ void send(int slot, A value) {
    unsigned place = remote(&from[rank()][slot]), signal = remote(&barrier);
    if constexpr (sizeof(A) == 4)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(place),
                   "f"(value), "r"(signal)
                   : "memory");
    else
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(place),
                   "d"(value), "r"(signal)
                   : "memory");
  }

  // True in the one block that may now read `from`.
  __device__ bool received() {
    if (rank() != 0) return false;
    for (unsigned done = 0; !done;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                   "  selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(local(&barrier))
                   : "memory");
    return true;
  }

  __device__ static unsigned local(const void* pointer) { return __cvta_generic_to_shared(pointer); }

  __device__ static unsigned remote(const void* pointer) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(address) : "r"(local(pointer)));
    return address;
  }
#else
  // The emulator runs one block at a time in the same shared memory, so the last to run is the receiver.
  int missing;

  void open() {
    if (rank() == (emulator::reversed ? BLOCKS - 1 : 0) && threadIdx.x == 0 && threadIdx.y == 0)
      missing = BLOCKS * COUNT;
  }

  void wait_until_open() { __syncthreads(); }

  void send(int slot, A value) { from[rank()][slot] = value, missing--; }

  bool received() {
    __syncthreads();
    if (rank() != (emulator::reversed ? 0 : BLOCKS - 1)) return false;
    if (missing) emulator::fail("a cluster sent another number of values than its inbox holds");
    return true;
  }
#endif
};

}  // namespace pk
