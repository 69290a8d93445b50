// NVIDIA's own occupancy calculator, which needs no GPU.
#include <cuda_occupancy.h>

#include "host/table/match.h"

// The calculator knows each SM's limit on blocks, and refuses more shared memory than the SM has.
extern "C" int resident_blocks(int sm, int sm_threads, int sm_shared_bytes, int threads, int shared_bytes,
                               int registers) {
  cudaOccDeviceProp card;
  card.computeMajor = sm / 10;
  card.computeMinor = sm % 10;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiprocessor = sm_threads;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.warpSize = 32;
  card.sharedMemPerBlock = 48 * 1024;
  card.sharedMemPerMultiprocessor = sm_shared_bytes;
  card.reservedSharedMemPerBlock = 1024;
  card.sharedMemPerBlockOptin = sm_shared_bytes - card.reservedSharedMemPerBlock;
  card.numSms = 1;

  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = threads;
  kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = shared_bytes;

  const cudaOccDeviceState state;
  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, shared_bytes))
    return -1;
  return result.activeBlocksPerMultiprocessor;
}

extern "C" bool runs_on(int kernel_sm, int card_sm) { return attngen::table::runs_on(kernel_sm, card_sm); }
