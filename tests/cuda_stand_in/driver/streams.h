// Streams that do their work as late as CUDA allows: when something waits for it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "process.h"

namespace stand_in {

struct Work {
  enum Kind { kernel, matmul, h2d, d2h, d2d, other };

  Kind kind = other;
  std::function<void()> run = [] {};
  size_t bytes = 0;  // copied
};

class Stream;

// The first `n_tasks` tasks of a stream. With no stream, a point that is always reached.
struct Point {
  std::shared_ptr<Stream> stream;
  uint64_t n_tasks = 0;

  bool reached() const;
  void reach() const;
  bool poll() const;  // like reached(), but a caller who keeps asking gets there in the end
};

struct Capture {
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Work> nodes = {};
  bool invalidated = false;

  [[noreturn]] void invalidate(const char* by, cudaError_t = cudaErrorStreamCaptureUnsupported);
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(int device, unsigned flags, int priority)
      : device(device), flags(flags), priority(priority) {}

  static Stream& create(unsigned flags, int priority = 0);
  static Stream& from_handle(cudaStream_t handle);
  static const std::vector<std::shared_ptr<Stream>>& all();

  cudaStream_t handle() { return reinterpret_cast<cudaStream_t>(this); }
  Point end() { return {shared_from_this(), n_done_ + tasks_.size()}; }

  // Records the work if the stream is capturing; else counts and queues it.
  void submit(Work work, Point after = {});
  void replay(const std::vector<Work>& nodes, Point after);

  // The point that a host which synchronises with this stream waits for.
  Point fence(const char* waiter);
  void require_current_device() const;
  void require_no_implicit_capture() const;
  void destroy();

  const int device;
  const unsigned flags;
  const int priority;
  std::shared_ptr<Capture> capture;
  std::set<size_t> captured_ancestors;  // the nodes that the next one would come after

 private:
  friend Point;

  struct Task {
    Work work;
    std::vector<Point> after;
  };

  bool is_legacy() const;
  bool is_implicitly_ordered_with(const Stream& other) const;
  void enqueue(Work work, Point after);
  void run_until(uint64_t n_tasks);

  std::deque<Task> tasks_;
  uint64_t n_done_ = 0;
  size_t queued_bytes_ = 0;
  int n_polls_ = 0;
  bool destroyed_ = false;
};

void finish_device(int device);
void finish_all_devices();

// Invalidates any capture whose mode forbids this thread calls such as cudaMalloc.
void require_relaxed_captures(const char* call);

inline void raise_sticky_error() { require(faults.sticky == cudaSuccess, faults.sticky); }

}  // namespace stand_in

// CUDA's headers leave it opaque. Here it is a straight line, and a node is its position from 1.
struct CUgraph_st {
  std::vector<stand_in::Work> nodes;

  cudaGraphNode_t add(stand_in::Work work, const cudaGraphNode_t* after, size_t n_after) {
    const auto last = [&] { return reinterpret_cast<cudaGraphNode_t>(nodes.size()); };
    if (!nodes.empty() && (n_after != 1 || *after != last())) {
      stand_in::fail(cudaErrorNotSupported, "a graph's node must follow just the one before it");
    }
    nodes.push_back(std::move(work));
    return last();
  }
};
