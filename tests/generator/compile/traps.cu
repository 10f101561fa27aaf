// A kernel that passes every gate, and falls into one of the compiler's traps for each macro that is defined.
#ifndef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS __launch_bounds__(384, 1)
#endif
#ifndef GROWN_REGISTERS
#define GROWN_REGISTERS 240
#endif

__device__ inline void multiply(float (&d)[4], unsigned long a, unsigned long b) {
#ifndef NO_FENCE
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "l"(a), "l"(b));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ void await(float (&d)[4]) {
  asm volatile("wgmma.wait_group.sync.aligned %4;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "n"(kPending)
               : "memory");
}

extern "C" __global__ void LAUNCH_BOUNDS kernel(volatile float* data, unsigned long a, unsigned long b,
                                                int steps) {
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROWN_REGISTERS));

#ifdef INDEXED_ARRAY
  float table[64];
  for (int i = 0; i < 64; ++i) table[i] = data[i];
  data[0] = table[steps];
#endif
#ifdef TOO_MANY_VALUES
  float values[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 300; ++i) data[i] = values[299 - i];
#endif

  float d[4] = {data[0], data[1], data[2], data[3]};
#pragma unroll 1
  do {
    multiply(d, a, b);
#ifdef USED_IN_FLIGHT
    d[0] *= 2;
    multiply(d, b, a);
#endif
    await<1>(d);
#ifdef READ_BEFORE_WAIT
    data[steps] = d[0];
#endif
  } while (--steps);
#ifndef NO_LAST_WAIT
  await<0>(d);
#endif
  for (int i = 0; i < 4; ++i) data[threadIdx.x * 4 + i] = d[i];
}
