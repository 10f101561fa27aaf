// A Blackwell kernel that passes every gate, and falls into a trap for each macro that is defined.
extern "C" __global__ void __launch_bounds__(128, 1)
    kernel(unsigned long a, unsigned long b, unsigned shape) {
  __shared__ unsigned columns;
  const unsigned slot = __cvta_generic_to_shared(&columns);
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;" ::"r"(slot) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
  __syncthreads();

  unsigned issues;
#ifdef NOT_ELECTED
  issues = threadIdx.x == 0;
#else
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(issues));
#endif
  if (issues) {
    asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, 0;" ::"r"(columns), "l"(a), "l"(b),
                 "r"(shape));
  }
#ifndef NEVER_FREED
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" ::"r"(columns));
#endif
}
