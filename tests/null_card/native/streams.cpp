// Streams, events and graphs. All work is done at once, but each wait for it is recorded.
#include "card.h"

using namespace null_card;

namespace {

cudaStream_t capturing_stream = nullptr;
unsigned long long capture_count = 0;

// As on a real card, nothing may wait for the device while a graph is being captured.
cudaError_t wait_for(const char* what) {
  record("sync", what);
  return capturing_stream ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceSynchronize() { return wait_for("device"); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for("stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("event"); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return cudaSuccess;
}

// So long that the compiler's autotuner times each candidate only once or twice.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 100;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing_stream = stream;
  ++capture_count;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing_stream = nullptr;
  *graph = new_handle<cudaGraph_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  bool is_capturing = stream && stream == capturing_stream;
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  static cudaGraph_t in_progress = new_handle<cudaGraph_t>();
  if (id) *id = capture_count;
  if (graph) *graph = in_progress;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;  // torch warns of an empty graph
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t, unsigned long long) {
  *out = new_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  record_kernel("graph");
  return cudaSuccess;
}
}
