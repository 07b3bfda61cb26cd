// What there is to know about a stream.

#pragma once

#include <optional>

#include "calls.hpp"

namespace cuvmm_torch {

// PyTorch never destroys its own streams. The id of any other is its handle.
inline bool is_external(c10::cuda::CUDAStream stream) {
  return stream.id() > 2 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

struct CaptureInfo {
  // A capture that has failed is open until it is ended, and has no id.
  bool is_open = false;
  std::optional<uint64_t> id;
  cudaGraph_t graph = nullptr;
};

// A stream that can't be asked counts as in a capture that has failed.
inline CaptureInfo capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  if (cudaStreamGetCaptureInfo(stream, &status, &id, &graph) != cudaSuccess) {
    (void)cudaGetLastError();
    return {true, std::nullopt, nullptr};
  }
  if (status == cudaStreamCaptureStatusActive) {
    return {true, id, graph};
  }
  return {status != cudaStreamCaptureStatusNone, std::nullopt, nullptr};
}

} // namespace cuvmm_torch
