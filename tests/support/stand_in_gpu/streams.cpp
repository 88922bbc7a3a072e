// Streams, events and graphs. All work is done the moment that it is queued, but CUDA's rules for capturing are kept.
#include <cstdio>
#include <set>
#include <thread>
#include <utility>

#include "card.h"

namespace {

struct Graph {
  std::map<std::string, long> work;
  std::set<long> allocations;  // those that its copies and library calls use. A kernel's arguments cannot be read.
};

struct Capture {
  cudaGraph_t handle;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoilt;
  Graph graph;
};

auto& captures = *new std::map<void*, Capture>;  // by stream
auto& graphs = *new std::map<void*, Graph>;      // by the handle of a graph, or of its executable form
thread_local cudaStreamCaptureMode own_mode = cudaStreamCaptureModeGlobal;

cudaError_t wait(const char* call) {
  count("waits");
  return forbid_in_capture(call);
}

cudaError_t destroy_graph(void* handle) {
  Locked locked;
  graphs.erase(handle);
  return forbid_in_capture("destroying a graph");
}

}  // namespace

cudaError_t enqueue(const char* kind, void* stream, std::initializer_list<const void*> operands) {
  Locked locked;
  auto found = captures.find(stream);
  if (found == captures.end()) {
    count(kind);
    return cudaSuccess;
  }
  Capture& capture = found->second;
  capture.graph.work[kind]++;
  for (const void* operand : operands)
    if (long allocation = allocation_at(operand)) capture.graph.allocations.insert(allocation);
  return capture.is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t forbid_in_capture(const char* call) {
  Locked locked;
  cudaError_t error = cudaSuccess;
  for (auto& [stream, capture] : captures) {
    const bool is_own = capture.thread == std::this_thread::get_id();
    const bool are_global = capture.mode == cudaStreamCaptureModeGlobal && own_mode == cudaStreamCaptureModeGlobal;
    const bool is_relaxed = capture.mode == cudaStreamCaptureModeRelaxed || own_mode == cudaStreamCaptureModeRelaxed;
    if (!is_relaxed && (is_own || are_global)) {
      std::fprintf(stderr, "stand-in: %s is not allowed during a capture\n", call);
      count("illegal_calls");
      capture.is_spoilt = true;
      error = fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return error;
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  make_handle(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  make_handle(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventQuery(cudaEvent_t) { return forbid_in_capture("cudaEventQuery"); }

// Kernel tuning repeats a launch until 100 ms have passed, so a long time keeps it short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  count("timings");
  *milliseconds = 25;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) {
  count("stream_waits");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return wait("cudaDeviceSynchronize"); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait("cudaStreamSynchronize"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait("cudaEventSynchronize"); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(own_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Locked locked;
  if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
  if (captures.count(stream)) return fail(cudaErrorIllegalState);
  Capture& capture = captures[stream] = {nullptr, mode, std::this_thread::get_id(), false, {}};
  make_handle(&capture.handle);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  Locked locked;
  auto ended = captures.extract(stream);
  *handle = nullptr;
  if (!ended) return fail(cudaErrorIllegalState);
  if (ended.mapped().is_spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  graphs[*handle = ended.mapped().handle] = ended.mapped().graph;
  count("captures");
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* handle, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Locked locked;
  auto found = captures.find(stream);
  *status = cudaStreamCaptureStatusNone;
  if (found == captures.end()) return cudaSuccess;
  *status = found->second.is_spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = uintptr_t(found->second.handle);
  if (handle) *handle = found->second.handle;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t*, size_t* nodes) {
  Locked locked;
  *nodes = 0;
  for (auto& [kind, amount] : graphs[handle].work) *nodes += amount;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t handle, unsigned long long) {
  Locked locked;
  make_handle(executable);
  graphs[*executable] = graphs[handle];
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Locked locked;
  if (!graphs.count(executable)) return fail(cudaErrorInvalidValue);
  const Graph& graph = graphs[executable];
  for (auto& [kind, amount] : graph.work) count("replayed_" + kind, amount);
  for (long allocation : graph.allocations) {
    if (!is_allocated(allocation)) {
      count("replays_on_freed_memory");
      break;
    }
  }
  return enqueue("replays", stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) { return destroy_graph(handle); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy_graph(executable); }

}  // extern "C"

SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
