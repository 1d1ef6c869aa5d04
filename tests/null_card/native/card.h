// What the parts of the null card share. A function that none of them defines returns success:
// see ../build.py.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>

namespace null_card {

struct Card {
  const char* key;  // in NULL_CARD
  const char* name;
  int major, minor;
  int multiprocessors, threads_per_multiprocessor;
  int shared_bytes;  // the most that one block may ask for
  int cache_mib;
  size_t memory_mib;
};

constexpr int kCudaVersion = 13000;
constexpr int kThreadsPerBlock = 1024;

const Card& card();
int attribute(int which);

// Makes `error` the thread's last error, and returns it.
cudaError_t fail(cudaError_t error);

// Adds a line to what null_card_take_events() gives.
void record(const char* kind, const char* name);

// A kernel could have changed any device memory, so no earlier upload can be read back.
void record_kernel(const char* name);
void forget_uploads();

// An opaque handle that differs from every other.
template <typename Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(new std::max_align_t);
}

}  // namespace null_card
