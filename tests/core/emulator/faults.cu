// A right kernel, into which the emulator's tests put one fault at a time. It writes D = A Aᵀ.
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "device/ptx/dependent_launch.cuh"

#include "wgmma_64.cuh"

namespace attngen {

// In the order of FAULTS in emulator_cases.py.
enum class Fault {
  none,
  no_wait_for_copies,
  no_proxy_fence,
  no_barrier,
  no_wait_for_product,
  early_overwrite,
  lost_arrival,
  lane_left_out,
  beyond_shared,
  beyond_tensor,
  misaligned,
  too_many_registers,
  no_wait_for_previous_kernel,
};

struct Params {
  const uint4* a;
  float* d;
  uint32_t* transposed;  // the first 8x8 of A
  Fault fault;
};

using Tile = SwizzledTile<64, 64>;

struct Storage {
  Tile a;
  ptx::Mbarrier done;
};

extern "C" __global__ void __launch_bounds__(128, 4) square(const __grid_constant__ Params params) {
  const auto has = [&](Fault fault) { return params.fault == fault; };
  auto& storage = ptx::shared_storage<Storage>();
  const uint32_t tile = ptx::shared_address(&storage.a);
  const int lane = ptx::lane();
  if (has(Fault::too_many_registers)) ptx::grow_registers<136>();
  if (threadIdx.x == 0) storage.done.init(128 + has(Fault::lost_arrival));
  if (!has(Fault::no_wait_for_previous_kernel)) ptx::wait_for_previous_kernel();
  for (int i = threadIdx.x; i < 512; i += 128)
    ptx::copy_async(tile + Tile::offset(i / 8, i % 8), params.a + i + has(Fault::beyond_tensor), true);
  if (!has(Fault::no_wait_for_copies)) ptx::drain_copies();
  if (!has(Fault::no_proxy_fence)) ptx::fence_async_proxy();
  __syncthreads();

  uint32_t transposed = ptx::load_shared_word(tile + Tile::offset(lane / 4, 0) + lane % 4 * 4);
  if (!has(Fault::lane_left_out) || lane > 0)
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(transposed));
  params.transposed[lane] = transposed;

  float d[32];
  const warpgroup::Operand<Tile> a(tile);
  warpgroup::mma_ABt<Dtype::bf16>(d, a, a);
  if (!has(Fault::no_wait_for_product) && !has(Fault::early_overwrite)) warpgroup::mma_wait(d);
  storage.done.arrive();
  if (!has(Fault::no_barrier)) storage.done.wait(0);
  if (!has(Fault::no_wait_for_product))
    reinterpret_cast<float*>(&storage)[has(Fault::beyond_shared) ? 4096 : threadIdx.x] = 0;

  for (int i = 0; i < 32; i += 2) {
    const int row = threadIdx.x / 32 * 16 + lane / 4 + i % 4 * 4, column = i / 4 * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(params.d + row * 64 + column + has(Fault::misaligned)) = {d[i], d[i + 1]};
  }
}

}  // namespace attngen
