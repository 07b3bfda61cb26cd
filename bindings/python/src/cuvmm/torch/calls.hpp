// Calling cuvmm from PyTorch: failures as exceptions, and statistics in PyTorch's form.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuvmm.h>

#include <string>
#include <unordered_map>

namespace cuvmm_torch {

using namespace c10::cuda::CUDACachingAllocator;

// The second half of the id of a named pool is this plus its handle. PyTorch counts from 1.
constexpr uint64_t NAMED_POOLS = uint64_t{1} << 62;

inline void check(cuvmm_status status) {
  TORCH_CHECK(status == CUVMM_OK, "cuvmm: ", cuvmm_last_error());
}

[[noreturn]] inline void unsupported(const char* what) {
  C10_THROW_ERROR(NotImplementedError, c10::str("cuvmm doesn't support ", what));
}

inline DeviceStats stats_of(c10::DeviceIndex device) {
  using Flat = std::unordered_map<std::string, int64_t>;
  Flat flat(256);
  auto keep = [](void* flat, const char* name, uint64_t value) {
    static_cast<Flat*>(flat)->emplace(name, static_cast<int64_t>(value));
  };
  check(cuvmm_visit_stats(device, keep, &flat));

  auto gauge = [&](const std::string& name) {
    return c10::CachingAllocator::Stat{
        flat.at(name + ".current"),
        flat.at(name + ".peak"),
        flat.at(name + ".allocated"),
        flat.at(name + ".freed")};
  };
  auto by_pool = [&](const std::string& name) {
    return c10::CachingAllocator::StatArray{
        gauge(name + ".all"), gauge(name + ".small_pool"), gauge(name + ".large_pool")};
  };
  DeviceStats stats;
  stats.allocation = by_pool("allocation");
  stats.segment = by_pool("segment");
  stats.active = by_pool("active");
  stats.inactive_split = by_pool("inactive_split");
  stats.allocated_bytes = by_pool("allocated_bytes");
  stats.reserved_bytes = by_pool("reserved_bytes");
  stats.active_bytes = by_pool("active_bytes");
  stats.inactive_split_bytes = by_pool("inactive_split_bytes");
  stats.requested_bytes = by_pool("requested_bytes");
  stats.num_alloc_retries = flat.at("num_alloc_retries");
  stats.num_ooms = flat.at("num_ooms");
  stats.num_device_alloc = flat.at("num_device_alloc");
  stats.num_device_free = flat.at("num_device_free");
  stats.max_split_size = -1;
  return stats;
}

inline size_t stat_of(c10::DeviceIndex device, const char* name) {
  uint64_t value = 0;
  check(cuvmm_stat(device, name, &value));
  return value;
}

} // namespace cuvmm_torch
