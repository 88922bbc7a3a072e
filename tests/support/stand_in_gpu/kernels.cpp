// Loading and launching kernels: torch's own, through the runtime, and Triton's, through the driver. None of them runs.
#include <unistd.h>

#include "card.h"

namespace {

thread_local void* stream_of_next_launch;

CUresult launch_loaded(void* stream) { return CUresult(enqueue("triton_kernels", stream)); }

}  // namespace

extern "C" {

// nvcc turns `kernel<<<..., stream>>>(...)` into calls of these four.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  stream_of_next_launch = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  *stream = stream_of_next_launch;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, void* stream) {
  return enqueue("torch_kernels", stream);
}

void* __cudaRegisterFatBinary(void* binary) { return binary; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return enqueue("torch_kernels", stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  return enqueue("torch_kernels", launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* facts, const void*) {
  *facts = {};
  facts->maxThreadsPerBlock = 1024;
  facts->numRegs = 32;
  facts->binaryVersion = facts->ptxVersion = setting("STAND_IN_CAPABILITY", 90);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  count("modules_loaded");
  make_handle(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return access(path, R_OK) == 0 ? cuModuleLoadData(module, nullptr) : CUDA_ERROR_FILE_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  make_handle(function);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return launch_loaded(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
  return launch_loaded(launch->hStream);
}

}  // extern "C"

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaKernelSetAttributeForDevice)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuTensorMapEncodeIm2col)
