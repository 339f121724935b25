#include "streams.h"

#include <algorithm>

#include "traps.h"

namespace stand_in {
namespace {

// A real device makes progress unasked. These bound what a program that relies on it piles up:
// CuPy, for one, frees its staging buffers only when polling finds their events done.
constexpr size_t max_queued_tasks = 4096;
constexpr size_t max_queued_bytes = 256 << 20;
constexpr int max_unanswered_polls = 64;

std::vector<std::shared_ptr<Stream>> streams;
Stream* legacy_streams[max_devices];

void count(const Work& work, int64_t& kernel_count) {
  switch (work.kind) {
    case Work::matmul:
      counts.matmul += 1;
      [[fallthrough]];
    case Work::kernel:
      kernel_count += 1;
      break;
    case Work::h2d:
      counts.h2d += 1;
      counts.h2d_bytes += work.bytes;
      break;
    case Work::d2h:
      counts.d2h += 1;
      counts.d2h_bytes += work.bytes;
      break;
    case Work::d2d:
      counts.d2d += 1;
      break;
    case Work::other:
      break;
  }
}

void plant_fault_if_due(Work& work) {
  const bool is_launch = work.kind == Work::kernel || work.kind == Work::matmul;
  if (is_launch && faults.launches_until_planned > 0 && --faults.launches_until_planned == 0) {
    work.run = [code = faults.planned] { throw Error{code}; };
  }
}

// A fault on the device is not the waiting call's own: it poisons the process.
void perform(const Work& work) {
  if (faults.sticky != cudaSuccess) return;
  try {
    work.run();
  } catch (Error error) {
    faults.sticky = error.code;
  }
}

}  // namespace

bool Point::reached() const { return !stream || stream->n_done_ >= n_tasks; }

void Point::reach() const {
  if (reached()) return;
  install_traps();
  stream->run_until(n_tasks);
}

bool Point::poll() const {
  if (!reached() && ++stream->n_polls_ > max_unanswered_polls) stream->end().reach();
  return reached();
}

void Capture::invalidate(const char* by, cudaError_t code) {
  invalidated = true;
  fail(code, "%s is not allowed while a stream is capturing", by);
}

Stream& Stream::create(unsigned flags, int priority) {
  const auto is_spent = [](auto& stream) { return stream->destroyed_ && stream->tasks_.empty(); };
  streams.erase(std::remove_if(streams.begin(), streams.end(), is_spent), streams.end());
  return *streams.emplace_back(std::make_shared<Stream>(current_device, flags, priority));
}

Stream& Stream::from_handle(cudaStream_t handle) {
  static thread_local Stream* per_thread_streams[max_devices];
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    auto& defaults = handle == cudaStreamPerThread ? per_thread_streams : legacy_streams;
    if (!defaults[current_device]) defaults[current_device] = &create(cudaStreamDefault);
    return *defaults[current_device];
  }
  for (auto& stream : streams) {
    if (stream->handle() == handle && !stream->destroyed_) return *stream;
  }
  fail(cudaErrorInvalidResourceHandle, "stream %p was destroyed or never existed", handle);
}

const std::vector<std::shared_ptr<Stream>>& Stream::all() { return streams; }

void Stream::submit(Work work, Point after) {
  if (capture) {
    require(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
    captured_ancestors.insert(capture->nodes.size());
    capture->nodes.push_back(std::move(work));
    return;
  }
  require_no_implicit_capture();
  count(work, counts.launch);
  enqueue(std::move(work), std::move(after));
}

void Stream::replay(const std::vector<Work>& nodes, Point after) {
  if (capture) capture->invalidate("launching a graph");
  submit({}, std::move(after));
  counts.graph_launch += 1;
  for (const Work& node : nodes) {
    count(node, counts.graph_kernels);
    enqueue(node, {});
  }
}

Point Stream::fence(const char* waiter) {
  if (capture) capture->invalidate(waiter);
  require_no_implicit_capture();
  const bool others_are_due = std::any_of(streams.begin(), streams.end(), [&](auto& other) {
    return is_legacy() && is_implicitly_ordered_with(*other) && !other->tasks_.empty();
  });
  if (others_are_due) enqueue({}, {});
  return end();
}

void Stream::require_current_device() const {
  if (device == current_device) return;
  fail(cudaErrorInvalidResourceHandle, "the stream is of device %d but device %d is current",
       device, current_device);
}

void Stream::require_no_implicit_capture() const {
  for (auto& other : streams) {
    if (other->capture && is_implicitly_ordered_with(*other)) {
      other->capture->invalidate("using the null stream", cudaErrorStreamCaptureImplicit);
    }
  }
}

void Stream::destroy() {
  destroyed_ = true;
  capture = nullptr;
}

bool Stream::is_legacy() const { return this == legacy_streams[device]; }

bool Stream::is_implicitly_ordered_with(const Stream& other) const {
  const bool both_block = !((flags | other.flags) & cudaStreamNonBlocking);
  return device == other.device && both_block && is_legacy() != other.is_legacy();
}

void Stream::enqueue(Work work, Point after) {
  plant_fault_if_due(work);
  Task task{std::move(work), {}};
  if (!after.reached()) task.after.push_back(std::move(after));
  for (auto& other : streams) {
    if (!other->tasks_.empty() && is_implicitly_ordered_with(*other)) {
      task.after.push_back(other->end());
    }
  }
  if (tasks_.size() >= max_queued_tasks || queued_bytes_ >= max_queued_bytes) end().reach();
  queued_bytes_ += task.work.bytes;
  tasks_.push_back(std::move(task));
}

void Stream::run_until(uint64_t n_tasks) {
  for (; n_done_ < n_tasks; ++n_done_) {
    const Task& task = tasks_.front();
    for (const Point& point : task.after) point.reach();
    perform(task.work);
    queued_bytes_ -= task.work.bytes;
    tasks_.pop_front();
  }
  if (tasks_.empty()) n_polls_ = 0;
}

void finish_device(int device) {
  // Newest first: a consumer that forgot to wait for its producer is usually the newer stream.
  for (auto stream = streams.rbegin(); stream != streams.rend(); ++stream) {
    if ((*stream)->device == device) (*stream)->end().reach();
  }
}

void finish_all_devices() {
  for (int device = 0; device < settings.n_devices; ++device) finish_device(device);
}

void require_relaxed_captures(const char* call) {
  for (auto& stream : streams) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (capture->mode == cudaStreamCaptureModeGlobal ||
        capture->thread == std::this_thread::get_id()) {
      capture->invalidate(call);
    }
  }
}

}  // namespace stand_in
