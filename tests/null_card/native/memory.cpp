// Device memory is address space with no pages behind it, so host code that touches it crashes.
// A read from the device gives zeros. The exception is a small upload that no kernel can have
// changed since: DDP and ZeRO-3 send lists of integers through the device, and check them.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "card.h"

namespace null_card {
namespace {

constexpr size_t kContextBytes = size_t{300} << 20;  // what CUDA itself takes from a card
constexpr size_t kPage = size_t{2} << 20;
constexpr size_t kLargestRememberedUpload = 1 << 16;

struct Memory {
  std::mutex mutex;
  size_t used = kContextBytes;
  std::map<const char*, size_t> allocations, pinned;
  std::map<const char*, std::string> uploads;
};

// Never destroyed, because torch still frees memory while the process exits.
Memory& memory() {
  static Memory* state = new Memory;
  return *state;
}

char* reserve_addresses(size_t bytes, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + kPage, protection, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  return static_cast<char*>(start) + -reinterpret_cast<size_t>(start) % kPage;
}

bool take_from_card(size_t bytes) {
  if (memory().used + bytes > card().memory_mib << 20) return false;
  memory().used += bytes;
  return true;
}

// The entry with the greatest start that is not above the address.
template <typename Ranges>
auto* entry_before(Ranges& ranges, const void* address) {
  auto after = ranges.upper_bound(static_cast<const char*>(address));
  return after == ranges.begin() ? nullptr : &*--after;
}

bool is_pinned(const void* address) {
  auto* range = entry_before(memory().pinned, address);
  return range && address < range->first + range->second;
}

void upload(char* device, const char* host, size_t bytes) {
  record("upload", is_pinned(host) ? "pinned" : "pageable");
  if (bytes <= kLargestRememberedUpload) memory().uploads[device].assign(host, bytes);
}

void download(char* host, const char* device, size_t bytes) {
  record("download", is_pinned(host) ? "pinned" : "pageable");
  auto* known = entry_before(memory().uploads, device);
  if (known && device + bytes <= known->first + known->second.size()) {
    known->second.copy(host, bytes, device - known->first);
  } else {
    memset(host, 0, bytes);
  }
}

}  // namespace

void forget_uploads() {
  std::lock_guard lock(memory().mutex);
  memory().uploads.clear();
}

}  // namespace null_card

using namespace null_card;

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = card().memory_mib << 20;
  *free = *total - memory().used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard lock(memory().mutex);
  if (!take_from_card(bytes)) return fail(cudaErrorMemoryAllocation);
  char* start = reserve_addresses(bytes, PROT_NONE);
  memory().allocations[start] = bytes;
  *pointer = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  std::lock_guard lock(memory().mutex);
  if (auto freed = memory().allocations.extract(static_cast<char*>(pointer))) {
    memory().used -= freed.mapped();
    munmap(pointer, freed.mapped());
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = reserve_addresses(bytes, PROT_READ | PROT_WRITE);
  return cudaHostRegister(*pointer, bytes, 0);
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  std::lock_guard lock(memory().mutex);
  memory().pinned[static_cast<char*>(pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  std::lock_guard lock(memory().mutex);
  *out = {};
  out->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  std::lock_guard lock(memory().mutex);
  if (kind == cudaMemcpyHostToDevice) {
    upload(static_cast<char*>(to), static_cast<const char*>(from), bytes);
  } else if (kind == cudaMemcpyDeviceToHost) {
    download(static_cast<char*>(to), static_cast<const char*>(from), bytes);
  } else {
    record("launch", "memcpy");
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  record("sync", "memcpy");
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) {
  record_kernel("memset");
  return cudaSuccess;
}

// Expandable segments reserve addresses, and then map pages into them.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kPage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  *pointer = reinterpret_cast<CUdeviceptr>(reserve_addresses(bytes, PROT_NONE));
  return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// The handle is the size, which is all that releasing it needs.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp*, unsigned long long) {
  std::lock_guard lock(memory().mutex);
  *handle = bytes;
  return take_from_card(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard lock(memory().mutex);
  memory().used -= handle;
  return CUDA_SUCCESS;
}

// Triton asks for the device's address of each argument.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(out) = pointer;
  return CUDA_SUCCESS;
}
}
