// PyTorch's allocator as C functions. PYTORCH_CUDA_ALLOC_CONF picks its mode.

#include <c10/cuda/CUDACachingAllocator.h>

namespace caching = c10::cuda::CUDACachingAllocator;

extern "C" {

void peer_start() { caching::init(1); }

void* peer_allocate(int, size_t bytes, cudaStream_t stream) {
  try {
    return caching::raw_alloc_with_stream(bytes, stream);
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;
  }
}

int peer_free(void* pointer) {
  caching::raw_delete(pointer);
  return 0;
}

void peer_start_afresh() {
  caching::emptyCache();
  caching::resetPeakStats(0);
}

size_t peer_peak() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
}
