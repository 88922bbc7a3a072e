// The state that the stand-in's entry points share. See __init__.py for what the stand-in is.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>

// Defines entry points whose only duty is to succeed. Zero means success in every CUDA library.
#define SUCCEEDS(name) \
  extern "C" int succeed_##name() __asm__(#name); \
  int succeed_##name() { return 0; }

// Holds the card's one lock. Like all state here it is never destroyed, since torch still calls in while Python exits.
struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked();
};

// An environment variable, read at each use so that a test can change the card while it runs.
inline long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

// device.cpp
void count(const std::string& what, long amount = 1);
cudaError_t fail(cudaError_t error);  // keeps it for cudaGetLastError
size_t total_bytes();

// Streams, events, modules and library handles are only distinct numbers.
template <class Handle>
void make_handle(Handle* handle) {
  extern uintptr_t next_handle();
  *handle = reinterpret_cast<Handle>(next_handle());
}

// memory.cpp
long allocation_at(const void* address);  // a serial number, or 0 if this is not device memory
bool is_allocated(long allocation);

// streams.cpp
// Counts one piece of work on a stream, or records it if the stream is capturing. `operands` are the addresses it uses.
cudaError_t enqueue(const char* kind, void* stream, std::initializer_list<const void*> operands = {});
// For a call that CUDA forbids during a capture. It spoils each capture that it breaks the rules of.
cudaError_t forbid_in_capture(const char* call);
