// The captures that cuvmm has been told of on one device.

#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <vector>

#include "calls.hpp"
#include "native.hpp"
#include "pool_ids.hpp"
#include "streams.hpp"

namespace cuvmm_torch {

// Each is open in cuvmm just while it is here. Its owner holds a lock over each call.
class Captures {
 public:
  enum class State {
    // PyTorch will say when it ends.
    ROUTED,
    // PyTorch has ended its route, as it also does on each side of a conditional node's body.
    UNROUTED,
    // PyTorch did not begin it.
    FOREIGN,
  };

  struct Capture {
    c10::MempoolId_t pool;
    uint64_t handle;
    cudaStream_t origin;
    State state;
    std::thread::id thread = std::this_thread::get_id();
    // The driver's ids for it and for its bodies, as far as they have been seen.
    std::set<uint64_t> ids = {};
    // By id, the stream that PyTorch made for a body.
    std::map<uint64_t, cudaStream_t> body_streams = {};
  };

  explicit Captures(c10::DeviceIndex device) : device_(device) {}

  bool empty() const {
    return open_.empty();
  }

  Capture* into(c10::MempoolId_t pool) {
    return find([&](const Capture& capture) { return capture.pool == pool; });
  }

  // This thread's, if the driver has ended it and PyTorch has not.
  Capture* failed() {
    return find([](const Capture& capture) {
      return capture.state == State::ROUTED && capture.thread == std::this_thread::get_id() &&
          !capture_of(capture.origin).is_open;
    });
  }

  Capture& open(c10::MempoolId_t pool, uint64_t handle, cudaStream_t origin, State state) {
    check(cuvmm_pool_begin_capture(handle, origin));
    if (open_.empty() && the<Native>().exists()) {
      warn_native();
    }
    return open_.emplace_back(Capture{pool, handle, origin, state});
  }

  void close(const Capture& capture) {
    cuvmm_pool_end_capture(capture.handle);
    open_.erase(open_.begin() + (&capture - open_.data()));
    if (open_.empty() && the<Native>().exists()) {
      the<Native>().end(device_, IDLE_POOL);
    }
  }

  // Nothing says when the others end, so the driver is asked.
  void close_finished() {
    auto is_finished = [](const Capture& capture) {
      if (capture.state == State::ROUTED) {
        return false;
      }
      CaptureInfo now = capture_of(capture.origin);
      return !now.is_open ||
          (capture.state == State::FOREIGN && now.id && !capture.ids.count(*now.id));
    };
    while (Capture* capture = find(is_finished)) {
      close(*capture);
    }
  }

  // Makes the stream's capture part of this one, and gives the stream that cuvmm is to know it as.
  //
  // PyTorch destroys a body's stream without notice. The body runs in the origin's order, so the
  // origin can stand for it.
  static cudaStream_t join(Capture& capture, cudaStream_t stream, bool is_external) {
    std::optional<uint64_t> id = capture_of(stream).id;
    if (id && capture.ids.insert(*id).second) {
      check(cuvmm_pytorch_nest(capture.handle, *id));
    }
    if (!id || !is_external || id == capture_of(capture.origin).id) {
      return stream;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        capture.body_streams.try_emplace(*id, stream).first->second == stream,
        "cuvmm doesn't support an ExternalStream in the body of a conditional node: use a "
        "torch.cuda.Stream");
    return capture.origin;
  }

 private:
  static constexpr c10::MempoolId_t IDLE_POOL{FOREIGN_CAPTURES, 0};

  template <typename IsChosen>
  Capture* find(IsChosen is_chosen) {
    auto capture = std::find_if(open_.begin(), open_.end(), is_chosen);
    return capture == open_.end() ? nullptr : &*capture;
  }

  // PyTorch's own allocator keeps its events out of captures only while it has a route.
  void warn_native() {
    if (!std::exchange(has_idle_pool_, true)) {
      the<Native>()->createOrIncrefPool(device_, IDLE_POOL, nullptr);
    }
    the<Native>().begin(device_, IDLE_POOL, [](cudaStream_t) { return false; });
  }

  c10::DeviceIndex device_;
  std::vector<Capture> open_;
  bool has_idle_pool_ = false;
};

} // namespace cuvmm_torch
