// What the card says about itself, its errors, and the counts that tests read.
#include <dlfcn.h>

#include <atomic>

#include "card.h"

namespace {

auto& the_lock = *new std::recursive_mutex;
auto& counts = *new std::map<std::string, long>;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;

int device_count() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : setting("STAND_IN_GPUS", 1);
}

// Those of an H100 SXM. The runtime and the driver number their attributes alike.
int attribute(int which) {
  const int capability = setting("STAND_IN_CAPABILITY", 90);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability % 10;
    case cudaDevAttrMultiProcessorCount: return setting("STAND_IN_MULTIPROCESSORS", 132);
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1'980'000;
    case cudaDevAttrMemoryClockRate: return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

int missing_entry_point() { return CUDA_ERROR_NOT_SUPPORTED; }

template <class Status = cudaError_t, class Value, class Given>
Status answer(Value* place, Given value) {
  *place = Value(value);
  return Status(0);
}

}  // namespace

Locked::Locked() : std::lock_guard<std::recursive_mutex>(the_lock) {}

void count(const std::string& what, long amount) {
  Locked locked;
  counts[what] += amount;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

size_t total_bytes() { return size_t(setting("STAND_IN_MIB", 80 << 10)) << 20; }

uintptr_t next_handle() {
  static std::atomic<uintptr_t> latest{1 << 12};
  return latest += 64;
}

extern "C" {

// All counts so far, a line each. The text lasts until this thread asks again.
const char* stand_in_counts() {
  Locked locked;
  thread_local std::string text;
  text.clear();
  for (auto& [what, amount] : counts) text += what + " " + std::to_string(amount) + "\n";
  return text.c_str();
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaSetDevice(int device) {
  return device < device_count() ? answer(&current_device, device) : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaGetDeviceCount(int* devices) { return answer(devices, device_count()); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, "Stand-in for an NVIDIA H100");
  card->totalGlobalMem = total_bytes();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// torch asks for many driver functions at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return answer(function, found ? found : reinterpret_cast<void*>(missing_entry_point));
}

CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* devices) { return answer<CUresult>(devices, device_count()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, &counts); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer<CUresult>(text, "refused by the stand-in"); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer<CUresult>(value, attribute(which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer<CUresult>(is_active, true);
}

}  // extern "C"

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)
