// Which pool a request on one device goes to.
//
// PyTorch begins a route to a pool with a filter on streams, for a capture or for `use_mem_pool`.
// The latest route that takes a stream has its requests.

#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "calls.hpp"
#include "captures.hpp"
#include "native.hpp"
#include "pools.hpp"
#include "streams.hpp"

namespace cuvmm_torch {

// Nothing is allocated under its lock. A destructor may end and release, so those don't throw.
class Router {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  struct Destination {
    // What cuvmm is to know the stream as.
    cudaStream_t stream;
    // 0 for wherever cuvmm would put it.
    uint64_t pool = 0;
    bool is_native = false;
  };

  explicit Router(c10::DeviceIndex device) : device_(device), pools_(device), captures_(device) {}

  Destination route(cudaStream_t stream, bool is_external) {
    if (!is_busy_.load(std::memory_order_acquire)) {
      return {stream};
    }
    Lock lock(*this);
    Destination destination{stream};
    for (const Route& route : routes_) {
      if (Capture* capture =
              route.is_capture && route.takes(stream) ? captures_.into(route.pool) : nullptr) {
        destination.stream = Captures::join(*capture, stream, is_external);
      }
    }
    if (const Route* route = latest_for(stream)) {
      destination.is_native = pools_.at(route->pool).is_native;
      destination.pool = destination.is_native ? 0 : pools_.handle_of(route->pool);
    }
    return destination;
  }

  void begin(c10::MempoolId_t id, Filter takes) {
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device_);
    Lock lock(*this);
    Capture* open = captures_.into(id);
    bool resumes = open != nullptr && open->state == State::UNROUTED;
    // A graph's filter takes only streams in its capture, which has not begun.
    bool is_capture = resumes || (stream.stream() != nullptr && !takes(stream));
    Pools::Pool& pool = pools_.add_use(id);
    try {
      if (resumes) {
        open->state = State::ROUTED;
      } else if (is_capture) {
        captures_.open(id, pools_.handle_of(id), stream, State::ROUTED);
      }
      if (pool.is_native) {
        the<Native>().begin(device_, id, takes);
      }
    } catch (...) {
      lock.endings.push_back(pools_.end_use(id));
      throw;
    }
    routes_.push_back({id, std::move(takes), is_capture, std::this_thread::get_id()});
  }

  void end(c10::MempoolId_t id) {
    Lock lock(*this);
    auto is_any = [&](const Route& route) { return route.pool == id; };
    auto is_own = [&](const Route& route) {
      return is_any(route) && route.thread == std::this_thread::get_id();
    };
    Pools::Pool* pool = pools_.find(id);
    // If its capture has been written off, the release that follows must take no other's use.
    if (!end_latest(is_own) && !end_latest(is_any) && pool != nullptr && pool->written_off > 0) {
      pool->written_off -= 1;
      pool->uses += 1;
    }
    captures_.close_finished();
  }

  void release(c10::MempoolId_t id) {
    Lock lock(*this);
    end_use(lock, id);
  }

  // PyTorch 2.11 neither ends nor releases the pool of a capture that fails.
  void write_off_failed_capture() {
    Lock lock(*this);
    if (Capture* capture = captures_.failed()) {
      c10::MempoolId_t id = capture->pool;
      end_latest([&](const Route& route) { return route.pool == id && route.is_capture; });
      captures_.close_finished();
      pools_.at(id).written_off += 1;
      end_use(lock, id);
    }
  }

  // Takes on the stream's capture, which PyTorch did not begin. It goes into the pool that the
  // stream is routed to, or else into one that lasts as long as the graph.
  bool adopt_capture(cudaStream_t stream) {
    Lock lock(*this);
    CaptureInfo info = capture_of(stream);
    if (!info.id) {
      return false;
    }
    const Route* route = latest_for(stream);
    c10::MempoolId_t id = route ? route->pool : c10::MempoolId_t{FOREIGN_CAPTURES + *info.id, 0};
    if (Capture* open = captures_.into(id)) {
      return open->ids.count(*info.id) == 1;
    }
    if (route == nullptr) {
      foreign_graphs_.emplace_back(id, flag_at_end_of(info.graph));
      pools_.add_use(id);
    }
    captures_.open(id, pools_.handle_of(id), stream, State::FOREIGN).ids.insert(*info.id);
    return true;
  }

  // Catches up with the ends that nothing announces. Says whether a capture is still open.
  bool settle() {
    Lock lock(*this);
    return !captures_.empty();
  }

  // For what concerns the pools alone.
  template <typename Work>
  auto with_pools(Work work) {
    Lock lock(*this);
    return work(pools_);
  }

 private:
  using Capture = Captures::Capture;
  using State = Captures::State;
  using Flag = std::shared_ptr<std::atomic<bool>>;

  struct Route {
    c10::MempoolId_t pool;
    Filter takes;
    bool is_capture;
    std::thread::id thread;
  };

  // Whoever takes the lock finds the captures and graphs that have ended gone.
  struct Lock {
    explicit Lock(Router& router) : router(router), guard(router.mutex_) {
      router.captures_.close_finished();
      auto& graphs = router.foreign_graphs_;
      for (auto graph = graphs.begin(); graph != graphs.end();) {
        if (*graph->second) {
          router.end_use(*this, graph->first);
          graph = graphs.erase(graph);
        } else {
          graph++;
        }
      }
    }

    ~Lock() {
      router.is_busy_ = !router.routes_.empty() || !router.captures_.empty();
    }

    Router& router;
    // Declared first, and so dropped after the guard.
    std::vector<Pools::Ending> endings;
    std::lock_guard<std::mutex> guard;
  };

  const Route* latest_for(cudaStream_t stream) const {
    auto takes = [&](const Route& route) { return route.takes(stream); };
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), takes);
    return route == routes_.rend() ? nullptr : &*route;
  }

  template <typename IsChosen>
  bool end_latest(IsChosen is_chosen) {
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), is_chosen);
    if (route == routes_.rend()) {
      return false;
    }
    if (Capture* capture = route->is_capture ? captures_.into(route->pool) : nullptr) {
      capture->state = State::UNROUTED;
    }
    if (pools_.at(route->pool).is_native) {
      the<Native>().end(device_, route->pool);
    }
    routes_.erase(std::next(route).base());
    return true;
  }

  // The last use takes with it the routes and the capture that were never ended.
  void end_use(Lock& lock, c10::MempoolId_t id) {
    if (Pools::Pool* pool = pools_.find(id); pool != nullptr && pool->uses == 1) {
      while (end_latest([&](const Route& route) { return route.pool == id; })) {
      }
      if (Capture* capture = captures_.into(id)) {
        captures_.close(*capture);
      }
    }
    lock.endings.push_back(pools_.end_use(id));
  }

  // The driver sets it when the graph, its copies and their launches have all gone.
  static Flag flag_at_end_of(cudaGraph_t graph) {
    auto raise = [](void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = true; };
    Flag flag = std::make_shared<std::atomic<bool>>(false);
    cudaUserObject_t object = nullptr;
    C10_CUDA_CHECK(
        cudaUserObjectCreate(&object, new Flag(flag), +raise, 1, cudaUserObjectNoDestructorSync));
    C10_CUDA_CHECK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
    return flag;
  }

  c10::DeviceIndex device_;
  std::atomic<bool> is_busy_ = false;
  // Beginning a capture may wait for its device, so each device has its own.
  std::mutex mutex_;
  Pools pools_;
  Captures captures_;
  std::vector<Route> routes_;
  std::vector<std::pair<c10::MempoolId_t, Flag>> foreign_graphs_;
};

class Routers {
 public:
  Routers() {
    for (int device = 0; device < CUVMM_MAX_DEVICES; device++) {
      all.push_back(std::make_unique<Router>(device));
    }
  }

  std::vector<std::unique_ptr<Router>> all;
};

inline Router& router_of(c10::DeviceIndex device) {
  return *the<Routers>().all.at(device);
}

} // namespace cuvmm_torch
