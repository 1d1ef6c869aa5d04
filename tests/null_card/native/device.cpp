// Which card this is, and what it says about itself.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "card.h"

namespace null_card {

const Card& card() {
  static const Card cards[] = {
      {"3090", "NVIDIA GeForce RTX 3090", 8, 6, 82, 1536, 101376, 6, 24135},
      {"4090", "NVIDIA GeForce RTX 4090", 8, 9, 128, 1536, 101376, 72, 24135},
      {"H100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 232448, 50, 81079},
      {"T4", "Tesla T4", 7, 5, 40, 1024, 65536, 4, 14915},
  };
  static const char* wanted = getenv("NULL_CARD");
  for (const Card& candidate : cards) {
    if (wanted && strcmp(candidate.key, wanted) == 0) return candidate;
  }
  return cards[0];
}

// The runtime and the driver number their attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_multiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_bytes + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return kThreadsPerBlock;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 0xffff;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    case cudaDevAttrClockRate: return 1'700'000;
    case cudaDevAttrMemoryClockRate: return 9'000'000;
    default: return 0;
  }
}

static thread_local int current_device = 0;
static thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

static int card_count() {
  const char* count = getenv("NULL_CARD_COUNT");
  return count ? atoi(count) : 1;
}

static int succeed() { return 0; }

}  // namespace null_card

using namespace null_card;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = card_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= card_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  *out = {};
  strcpy(out->name, card().name);
  out->major = card().major;
  out->minor = card().minor;
  out->totalGlobalMem = card().memory_mib << 20;
  out->l2CacheSize = card().cache_mib << 20;
  out->multiProcessorCount = card().multiprocessors;
  out->maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
  out->maxBlocksPerMultiProcessor = 16;
  out->maxThreadsPerBlock = kThreadsPerBlock;
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = card().shared_bytes;
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// torch looks the driver's functions up by name, so they must resolve to this library's.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(succeed);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static CUcontext only = new_handle<CUcontext>();
  *context = only;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the null card";
  return CUDA_SUCCESS;
}
}
