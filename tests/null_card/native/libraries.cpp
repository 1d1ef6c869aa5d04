// cuBLAS, cuDNN, NCCL and NVML: only what torch needs to hear from them. Their headers are left
// out, so a function declares just the arguments up to the last one that it uses.
#include <cstdint>
#include <cstring>

#include "card.h"

using namespace null_card;

#define GIVES_HANDLE(function)     \
  int function(void** handle) {    \
    *handle = new_handle<void*>(); \
    return 0;                      \
  }

#define COMPUTES(function)    \
  int function() {            \
    record_kernel(#function); \
    return 0;                 \
  }

// Ranks that upload the same list and broadcast it must read it back, so uploads are kept.
#define COMMUNICATES(function)   \
  int function() {               \
    record("launch", #function); \
    return 0;                    \
  }

extern "C" {

GIVES_HANDLE(cublasCreate_v2)
COMPUTES(cublasSgemm_v2)
COMPUTES(cublasSgemv_v2)
COMPUTES(cublasSgemmStridedBatched)
COMPUTES(cublasGemmEx)
COMPUTES(cublasGemmStridedBatchedEx)
COMPUTES(cublasLtMatmul)

size_t cublasLtGetVersion() { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* results, int* found) {
  constexpr size_t kResultBytes = 96;
  memset(results, 0, kResultBytes);
  *found = 1;
  return 0;
}

GIVES_HANDLE(cudnnCreate)
COMPUTES(cudnnBackendExecute)

int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  constexpr int kExecutionPlan = 5;
  if (type == kExecutionPlan) record("plan", "cudnn");
  *descriptor = new_handle<void*>();
  return 0;
}

// The heuristics offer one engine, which needs no workspace and has no knobs or notes.
int cudnnBackendGetAttribute(void*, int name, int type, int64_t wanted, int64_t* found, void* out) {
  constexpr int kHeuristicResults = 202, kInt64 = 3, kInt32 = 23;
  if (found) *found = name == kHeuristicResults || wanted == 1;
  if (out && wanted == 1 && (type == kInt64 || type == kInt32)) {
    memset(out, 0, type == kInt64 ? sizeof(int64_t) : sizeof(int32_t));
  }
  return 0;
}

COMMUNICATES(ncclAllReduce)
COMMUNICATES(ncclAllGather)
COMMUNICATES(ncclReduce)
COMMUNICATES(ncclReduceScatter)
COMMUNICATES(ncclBcast)
COMMUNICATES(ncclBroadcast)

struct NcclId {
  char bytes[128];
};

int ncclGetUniqueId(NcclId* id) {
  *id = {};
  return 0;
}

GIVES_HANDLE(ncclCommInitRankConfig)

int ncclCommSplit(void*, int, int, void** part) { return ncclCommInitRankConfig(part); }

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

// torch's allocator needs NVML to start, and falls back to the runtime for all else.
#define UNSUPPORTED(function) \
  int function() { return 3; }

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
UNSUPPORTED(nvmlInit)
UNSUPPORTED(nvmlDeviceGetCount_v2)
UNSUPPORTED(nvmlDeviceGetComputeRunningProcesses)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
}
