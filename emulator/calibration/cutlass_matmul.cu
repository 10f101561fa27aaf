// CUTLASS's matmul in float16, on clusters of two, with an epilogue of TMA stores. For PEER_SM 90: 128x256x64
// tiles, a producer and two cooperating consumer warpgroups, and multicast of B. For PEER_SM 100: 256x256x64
// tiles for a pair of blocks, two accumulators in tensor memory, and work stolen from unlaunched clusters.
#include <cuda.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace peer {

#if PEER_SM == 90
using Arch = cutlass::arch::Sm90;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
using MainLoopSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
#else
using Arch = cutlass::arch::Sm100;
using Tile = cute::Shape<cute::_256, cute::_256, cute::_64>;
using MainLoopSchedule = cutlass::gemm::KernelTmaWarpSpecialized2SmSm100;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized2Sm;
#endif

using Element = cutlass::half_t;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
using cutlass::arch::OpClassTensorOp;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
constexpr int kAlignment = 16 / sizeof(Element);

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Arch, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
    RowMajor, kAlignment, Element, RowMajor, kAlignment, EpilogueSchedule>::CollectiveOp;

using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using MainLoop =
    cutlass::gemm::collective::CollectiveBuilder<Arch, OpClassTensorOp, Element, RowMajor, kAlignment,
                                                 Element, ColumnMajor, kAlignment, float, Tile, Cluster,
                                                 Stages, MainLoopSchedule>::CollectiveOp;

using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>;

}  // namespace peer

using peer::Kernel;

extern "C" __global__ __launch_bounds__(Kernel::MaxThreadsPerBlock, 1) void cutlass_matmul(
    const __grid_constant__ Kernel::Params params) {
  extern __shared__ char shared[];
  Kernel{}(params, shared);
}

// out[batch, m, n] = a[batch, m, k] @ b[batch, n, k].T, all contiguous. `function` is cutlass_matmul, loaded
// from the cubin: the launch goes through the driver API alone.
extern "C" CUresult launch(CUfunction function, const peer::Element* a, const peer::Element* b,
                           peer::Element* out, int batch, int m, int n, int k, int sm_count) {
  const auto contiguous = [](int64_t rows, int64_t columns) {
    return cute::make_stride(columns, cute::_1{}, rows * columns);
  };
  Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                              {m, n, k, batch},
                              {a, contiguous(m, k), b, contiguous(n, k)},
                              {{}, nullptr, contiguous(m, n), out, contiguous(m, n)}};
  arguments.hw_info.sm_count = sm_count;
  if (!Kernel::can_implement(arguments)) return CUDA_ERROR_INVALID_VALUE;
  Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);

  const CUresult opted_in = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               Kernel::SharedStorageSize);
  if (opted_in != CUDA_SUCCESS) return opted_in;

  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {cute::size<0>(peer::Cluster{}), cute::size<1>(peer::Cluster{}), 1};
  const dim3 grid = Kernel::get_grid_shape(params), block = Kernel::get_block_shape();
  const CUlaunchConfig config{grid.x,  grid.y,   grid.z, block.x, block.y, block.z, Kernel::SharedStorageSize,
                              nullptr, &cluster, 1};
  void* parameters[] = {&params};
  return cuLaunchKernelEx(&config, function, parameters, nullptr);
}
