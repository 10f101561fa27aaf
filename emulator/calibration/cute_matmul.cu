// A tf32 matmul on tcgen05 with both inputs MN-major, which takes the swizzle of 32-byte atoms that Triton
// lacks. CuTe makes the layouts, the descriptors and the tensor map. TMA brings A and ordinary stores bring
// B, so that an error common to TMA and the MMA would show.
#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>
// This needs the above.
#include <cute/arch/tmem_allocator_sm100.hpp>

namespace peer {

using namespace cute;
using Element = tfloat32_t;
constexpr int kM = 128, kN = 64, kK = 32, kThreads = 128;

template <int kLines>
using TileLayout = decltype(tile_to_shape(UMMA::Layout_MN_SW128_32B_Atom<Element>{},
                                          Shape<Int<kLines>, Int<kK>>{}, Step<_2, _1>{}));

template <class Value>
__host__ __device__ auto mn_major(Value* values, int lines, int k, int batch) {
  return make_tensor(make_gmem_ptr(values), make_shape(lines, k, batch));
}

auto describe(const Element* a, int m, int k, int batch) {
  return make_tma_copy(SM90_TMA_LOAD{}, mn_major(a, m, k, batch), TileLayout<kM>{});
}

struct Params {
  decltype(describe(nullptr, 0, 0, 0)) a;
  const Element* b;
  float* out;
  int batch, m, n, k;
};

struct Storage {
  alignas(1024) ArrayEngine<Element, kM * kK> a;
  alignas(1024) ArrayEngine<Element, kN * kK> b;
  uint64_t full, done;
  uint32_t columns;
};

__device__ void multiply(const Params& params, Storage& storage) {
  const bool leads = threadIdx.x == 0, allocates = threadIdx.x < 32;
  TMEM::Allocator1Sm allocator;
  if (allocates) allocator.allocate(kN, &storage.columns);
  if (leads) initialize_barrier(storage.full), initialize_barrier(storage.done);
  __syncthreads();

  auto mma =
      make_tiled_mma(SM100_MMA_TF32_SS<Element, Element, float, kM, kN, UMMA::Major::MN, UMMA::Major::MN>{});
  auto own = mma.get_slice(0);
  auto a_tile = make_tensor(make_smem_ptr(storage.a.begin()), TileLayout<kM>{});
  auto b_tile = make_tensor(make_smem_ptr(storage.b.begin()), TileLayout<kN>{});
  auto a_steps = own.make_fragment_A(own.partition_A(a_tile));
  auto b_steps = own.make_fragment_B(own.partition_B(b_tile));
  auto places = own.partition_C(make_identity_tensor(Shape<Int<kM>, Int<kN>>{}));
  auto sums = own.make_fragment_C(places.shape());
  sums.data() = storage.columns;

  const auto a = params.a.get_tma_tensor(make_shape(params.m, params.k, params.batch))(_, _, blockIdx.z);
  const auto b = mn_major(params.b, params.n, params.k, params.batch)(_, _, blockIdx.z);
  mma.accumulate_ = UMMA::ScaleOut::Zero;
  for (int step = 0; step * kK < params.k; ++step) {
    if (leads) {
      const auto tma = params.a.get_slice(0);
      set_barrier_transaction_bytes(storage.full, sizeof storage.a);
      copy(params.a.with(storage.full),
           tma.partition_S(local_tile(a, Shape<Int<kM>, Int<kK>>{}, make_coord(blockIdx.x, step))),
           tma.partition_D(a_tile));
    }
    for (int i = threadIdx.x; i < kN * kK; i += kThreads) {
      const int column = blockIdx.y * kN + i % kN, k = step * kK + i / kN;
      b_tile(i % kN, i / kN) = column < params.n && k < params.k ? b(column, k) : Element(0);
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    wait_barrier(storage.full, step % 2);
    if (allocates) {
      for (int k = 0; k < size<2>(a_steps); ++k, mma.accumulate_ = UMMA::ScaleOut::One) {
        gemm(mma, a_steps(_, _, k), b_steps(_, _, k), sums);
      }
      cutlass::arch::umma_arrive(&storage.done);
    }
    wait_barrier(storage.done, step % 2);
    __syncthreads();
  }

  const auto load = make_tmem_copy(SM100_TMEM_LOAD_32dp32b1x{}, sums);
  const auto own_places = load.get_slice(threadIdx.x).partition_D(places);
  auto values = make_tensor<float>(own_places.shape());
  copy(load, load.get_slice(threadIdx.x).partition_S(sums), values);
  cutlass::arch::fence_view_async_tmem_load();
  for (int i = 0; i < size(values); ++i) {
    const int row = blockIdx.x * kM + get<0>(own_places(i)), column = blockIdx.y * kN + get<1>(own_places(i));
    if (row < params.m && column < params.n) {
      params.out[(blockIdx.z * params.m + row) * params.n + column] = values(i);
    }
  }
  __syncthreads();
  if (allocates) allocator.free(storage.columns, kN);
}

}  // namespace peer

extern "C" __global__ void cute_matmul(const __grid_constant__ peer::Params params) {
  __shared__ peer::Storage storage;
  peer::multiply(params, storage);
}

// out[batch, m, n] = a[batch, k, m].T @ b[batch, k, n], launched as cutlass_matmul is.
extern "C" CUresult launch(CUfunction function, const peer::Element* a, const peer::Element* b, float* out,
                           int batch, int m, int n, int k, int /*sm_count*/) {
  peer::Params params{peer::describe(a, m, k, batch), b, out, batch, m, n, k};
  void* parameters[] = {&params};
  return cuLaunchKernel(function, cute::ceil_div(m, peer::kM), cute::ceil_div(n, peer::kN), batch,
                        peer::kThreads, 1, 1, 0, nullptr, parameters, nullptr);
}
