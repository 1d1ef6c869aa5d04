// Launches are checked against the card's limits and recorded by name. Nothing runs.
#include <cstring>
#include <unordered_map>

#include "card.h"

using namespace null_card;

namespace {

// Filled while libraries load, possibly before this one's own globals are initialised.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

// What stood between <<< and >>>.
thread_local cudaLaunchConfig_t pending_launch;

bool can_launch(dim3 grid, dim3 block, size_t shared_bytes) {
  const unsigned most = attribute(cudaDevAttrMaxGridDimY);
  return grid.x && grid.y && grid.z && grid.y <= most && grid.z <= most &&
         block.x * block.y * block.z <= kThreadsPerBlock &&
         shared_bytes <= size_t(card().shared_bytes);
}

}  // namespace

extern "C" {

// The runtime's kernels, which are torch's own. nvcc generates the calls that start with __cuda.

void** __cudaRegisterFatBinary(void*) { return new_handle<void**>(); }

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  kernel_names()[function] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pending_launch = {grid, block, shared, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pending_launch.gridDim;
  *block = pending_launch.blockDim;
  *shared = pending_launch.dynamicSmemBytes;
  *stream = pending_launch.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared,
                             cudaStream_t) {
  if (!can_launch(grid, block, shared)) return fail(cudaErrorInvalidConfiguration);
  auto named = kernel_names().find(function);
  record_kernel(named == kernel_names().end() ? "unnamed" : named->second);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* function,
                                void** arguments) {
  return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments,
                          launch->dynamicSmemBytes, launch->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute which, int value) {
  bool is_shared_memory = which == cudaFuncAttributeMaxDynamicSharedMemorySize;
  return is_shared_memory && value > card().shared_bytes ? fail(cudaErrorInvalidValue)
                                                         : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = kThreadsPerBlock;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 10 * card().major + card().minor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// The driver's kernels, which are Triton's. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreadsPerBlock
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream, void**, void**) {
  if (!can_launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  record_kernel(reinterpret_cast<const char*>(function));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ,
                        launch->blockDimX, launch->blockDimY, launch->blockDimZ,
                        launch->sharedMemBytes, launch->hStream, arguments, extra);
}
}
