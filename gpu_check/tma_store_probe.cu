// Stores one box of zeros at a tensor's corner, so that the host can see where TMA clips it.
constexpr int kBoxBytes = 256;

struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

extern "C" __global__ void __launch_bounds__(32, 1) tma_store_probe(const __grid_constant__ TensorMap map) {
  __shared__ __align__(128) unsigned char box[kBoxBytes];
  if (threadIdx.x != 0) return;
  for (int i = 0; i < kBoxBytes; ++i) box[i] = 0;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");

  const auto source = static_cast<unsigned>(__cvta_generic_to_shared(box));
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %1}], [%2];"
               :
               : "l"(&map), "r"(0), "r"(source)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
