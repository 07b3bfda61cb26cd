// Statistics in PyTorch's form.

#pragma once

#include <string>
#include <unordered_map>

#include "calls.hpp"

namespace cuvmm_torch {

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

// The sum of two peaks is an upper bound.
inline void add_stats(DeviceStats& sum, const DeviceStats& other) {
  for (auto gauges :
       {&DeviceStats::allocation,
        &DeviceStats::segment,
        &DeviceStats::active,
        &DeviceStats::inactive_split,
        &DeviceStats::allocated_bytes,
        &DeviceStats::reserved_bytes,
        &DeviceStats::active_bytes,
        &DeviceStats::inactive_split_bytes,
        &DeviceStats::requested_bytes}) {
    for (size_t pool = 0; pool < (sum.*gauges).size(); pool++) {
      c10::CachingAllocator::Stat& gauge = (sum.*gauges)[pool];
      const c10::CachingAllocator::Stat& more = (other.*gauges)[pool];
      gauge.current += more.current;
      gauge.peak += more.peak;
      gauge.allocated += more.allocated;
      gauge.freed += more.freed;
    }
  }
  sum.num_device_alloc += other.num_device_alloc;
  sum.num_device_free += other.num_device_free;
}

} // namespace cuvmm_torch
