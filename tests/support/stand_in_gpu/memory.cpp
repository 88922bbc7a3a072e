// Device memory, pinned memory and copies.
//
// Device memory is address space that nobody may touch, so it takes no RAM and a read from the host crashes, as it does
// with a real card. With STAND_IN_KEEPS_BYTES=1, copies really move bytes, to and from a second mapping behind each one.
#include <sys/mman.h>

#include "card.h"

namespace {

constexpr size_t ALIGNMENT = 2 << 20;
constexpr size_t CONTEXT_BYTES = 512 << 20;  // what a real driver takes for itself

struct Span {
  size_t bytes;
  long serial;
  char* mapping;
};

struct Spans : std::map<const char*, Span> {
  size_t bytes = 0;

  iterator round(const void* address) {
    auto after = upper_bound(static_cast<const char*>(address));
    if (after == begin()) return end();
    auto span = std::prev(after);
    return address < span->first + span->second.bytes ? span : end();
  }

  bool holds(const void* address) { return round(address) != end(); }

  void add(const void* start, size_t size, char* mapping) {
    static long serial;
    (*this)[static_cast<const char*>(start)] = {size, ++serial, mapping};
    bytes += size;
  }

  Span take(const void* start) {
    const Span span = extract(static_cast<const char*>(start)).mapped();
    bytes -= span.bytes;
    return span;
  }
};

auto& on_device = *new Spans;
auto& pinned = *new Spans;
auto& live_serials = *new std::map<long, bool>;

char* map_pages(size_t bytes, int access) {
  return static_cast<char*>(mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

// The untouchable range with room to align it, and then the bytes behind it.
size_t mapped_bytes(size_t bytes) { return 2 * (bytes / ALIGNMENT + 2) * ALIGNMENT; }

char* reachable(const void* address) {
  auto span = on_device.round(address);
  if (span == on_device.end()) return const_cast<char*>(static_cast<const char*>(address));
  return span->second.mapping + mapped_bytes(span->second.bytes) / 2 + (static_cast<const char*>(address) - span->first);
}

cudaError_t pin(void* start, size_t bytes, char* mapping) {
  if (pinned.holds(start)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  pinned.add(start, bytes, mapping);
  count("pinned_bytes", bytes);
  return cudaSuccess;
}

cudaError_t check_can_pin(const char* call, size_t bytes) {
  if (cudaError_t error = forbid_in_capture(call)) return error;
  const bool fits = long(pinned.bytes + bytes) <= setting("STAND_IN_PIN_BYTES", INT64_MAX);
  return fits ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

}  // namespace

long allocation_at(const void* address) {
  Locked locked;
  auto span = on_device.round(address);
  return span == on_device.end() ? 0 : span->second.serial;
}

bool is_allocated(long allocation) {
  Locked locked;
  return live_serials.count(allocation);
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Locked locked;
  *total = total_bytes();
  *free = *total - std::min(*total, CONTEXT_BYTES + on_device.bytes);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  Locked locked;
  if (cudaError_t error = forbid_in_capture("cudaMalloc")) return error;
  if (CONTEXT_BYTES + on_device.bytes + bytes > total_bytes()) return fail(cudaErrorMemoryAllocation);
  const size_t half = mapped_bytes(bytes) / 2;
  char* mapping = map_pages(2 * half, PROT_NONE);
  mprotect(mapping + half, half, PROT_READ | PROT_WRITE);
  *start = mapping + (ALIGNMENT - uintptr_t(mapping) % ALIGNMENT);
  on_device.add(*start, bytes, mapping);
  live_serials[allocation_at(*start)] = true;
  count("mallocs");
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  Locked locked;
  if (cudaError_t error = forbid_in_capture("cudaFree")) return error;
  if (!start) return cudaSuccess;
  const Span span = on_device.take(start);
  live_serials.erase(span.serial);
  munmap(span.mapping, mapped_bytes(span.bytes));
  count("frees");
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  Locked locked;
  if (cudaError_t error = check_can_pin("cudaHostRegister", bytes)) return error;
  return pin(start, bytes, nullptr);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  Locked locked;
  if (cudaError_t error = check_can_pin("cudaHostAlloc", bytes)) return error;
  char* mapping = map_pages(bytes, PROT_READ | PROT_WRITE);
  return pin(*start = mapping, bytes, mapping);
}

cudaError_t cudaHostUnregister(void* start) {
  Locked locked;
  if (cudaError_t error = forbid_in_capture("unpinning")) return error;
  if (!pinned.count(static_cast<char*>(start))) return fail(cudaErrorHostMemoryNotRegistered);
  const Span span = pinned.take(start);
  if (span.mapping) munmap(span.mapping, span.bytes);
  count("pinned_bytes", -long(span.bytes));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) { return cudaHostUnregister(start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* facts, const void* address) {
  Locked locked;
  *facts = {};
  facts->type = pinned.holds(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (on_device.holds(address)) facts->type = cudaMemoryTypeDevice;
  facts->devicePointer = facts->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

// Triton's launcher asks this of each argument, and so refuses a tensor on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr number) {
  Locked locked;
  const void* address = reinterpret_cast<const void*>(number);
  if (!on_device.holds(address) && !pinned.holds(address)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = number;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned asked, CUpointer_attribute* which, void** values, CUdeviceptr number) {
  const bool is_device = allocation_at(reinterpret_cast<const void*>(number));
  for (unsigned at = 0; at < asked; at++) {
    if (which[at] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(values[at]) = is_device * number;
    if (which[at] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *static_cast<int*>(values[at]) = is_device * CU_MEMORYTYPE_DEVICE;
    if (which[at] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) cudaGetDevice(static_cast<int*>(values[at]));
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  Locked locked;
  const bool reads_device = on_device.holds(from), writes_device = on_device.holds(to);
  if (setting("STAND_IN_KEEPS_BYTES", 0)) {
    std::memmove(reachable(to), reachable(from), bytes);
  } else if (reads_device && !writes_device) {
    // Numbers read back as 0, and a lone bool as true, so that a check of values lets the program go on.
    std::memset(to, bytes == 1, bytes);
  }
  const char* kind = pinned.holds(from) ? "pinned_copies" : "pageable_copies";
  if (reads_device) kind = writes_device ? "device_copies" : "copies_to_host";
  return enqueue(kind, stream, {to, from});
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaStreamSynchronize(nullptr)) return error;
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int, size_t, cudaStream_t stream) {
  return enqueue("torch_kernels", stream, {start});
}

cudaError_t cudaMemset(void* start, int value, size_t bytes) { return cudaMemsetAsync(start, value, bytes, nullptr); }

}  // extern "C"
