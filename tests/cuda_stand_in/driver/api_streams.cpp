// Streams, events and graphs.
#include <cuda.h>

#include <chrono>

#include "gate.h"

using namespace stand_in;
using Clock = std::chrono::steady_clock;

// CUDA's headers leave these two opaque.
struct CUevent_st {
  int device;
  unsigned flags;
  Point point = {};
  std::shared_ptr<Clock::time_point> time = {};  // written when the point is reached
  std::shared_ptr<Capture> capture = {};
  std::set<size_t> captured_ancestors = {};
};

struct CUgraphExec_st {
  std::vector<Work> nodes;
  Point last_launch = {};
};

namespace {

const Point& point_of(cudaEvent_t event) {
  if (event->capture) event->capture->invalidate("waiting for an event", cudaErrorCapturedEvent);
  return event->point;
}

void require_done(const Point& point) {
  const bool done = point.poll();
  raise_sticky_error();
  require(done, cudaErrorNotReady);
}

// Waiting for a captured event draws the stream into that capture.
void join_capture(Stream& stream, const CUevent_st& event) {
  if (stream.capture && stream.capture != event.capture) {
    stream.capture->invalidate("waiting for work outside the capture",
                               cudaErrorStreamCaptureIsolation);
  }
  require(event.capture->origin, cudaErrorCapturedEvent);
  stream.capture = event.capture;
  stream.captured_ancestors.insert(event.captured_ancestors.begin(),
                                   event.captured_ancestors.end());
}

}  // namespace

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags,
                                                int priority) {
  return call([&] { *stream = Stream::create(flags, priority).handle(); });
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

EXPORT cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return cleanup([&] { Stream::from_handle(stream).destroy(); });
}

EXPORT cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return inquiry([&] { *flags = Stream::from_handle(stream).flags; });
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return inquiry([&] { *priority = Stream::from_handle(stream).priority; });
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call([&] { require_done(Stream::from_handle(stream).fence("querying it")); });
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] {
    Stream::from_handle(stream).fence("synchronising").reach();
    counts.sync += 1;
  });
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  return call([&] {
    for (auto& stream : Stream::all()) {
      if (stream->capture && stream->device == current_device) {
        stream->capture->invalidate("synchronising the device");
      }
    }
    finish_device(current_device);
    counts.sync += 1;
  });
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return call([&] {
    Stream& stream = Stream::from_handle(handle);
    if (!event->capture && !event->point.stream) return;  // never recorded
    if (stream.capture || event->capture) return join_capture(stream, *event);
    stream.submit({}, event->point);
  });
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{current_device, flags}; });
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return cleanup([&] { delete event; });
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call([&] {
    Stream& stream = Stream::from_handle(handle);
    if (stream.device != event->device) {
      fail(cudaErrorInvalidResourceHandle, "an event of device %d was recorded on device %d",
           event->device, stream.device);
    }
    event->capture = stream.capture;
    event->captured_ancestors = stream.captured_ancestors;
    if (stream.capture) return;
    event->time = std::make_shared<Clock::time_point>();
    stream.submit({Work::other, [time = event->time] { *time = Clock::now(); }});
    event->point = stream.end();
  });
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] { require_done(point_of(event)); });
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    point_of(event).reach();
    counts.sync += 1;
  });
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (cudaEvent_t event : {start, end}) {
      require(event->time && !(event->flags & cudaEventDisableTiming),
              cudaErrorInvalidResourceHandle);
      require(point_of(event).reached(), cudaErrorNotReady);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call([&] {
    require(handle && handle != cudaStreamLegacy, cudaErrorStreamCaptureUnsupported);
    Stream& stream = Stream::from_handle(handle);
    require(!stream.capture, cudaErrorIllegalState);
    stream.capture = std::make_shared<Capture>(Capture{&stream, mode});
  });
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return call([&] {
    const auto& capture = Stream::from_handle(handle).capture;
    if (!capture) {
      *status = cudaStreamCaptureStatusNone;
    } else if (capture->invalidated) {
      *status = cudaStreamCaptureStatusInvalidated;
    } else {
      *status = cudaStreamCaptureStatusActive;
    }
  });
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = nullptr;
  return inquiry([&] {
    Stream& origin = Stream::from_handle(handle);
    const auto capture = origin.capture;
    require(capture != nullptr, cudaErrorIllegalState);
    require(capture->origin == &origin, cudaErrorStreamCaptureUnmatched);
    require(capture->mode == cudaStreamCaptureModeRelaxed ||
                capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread);
    const bool joined = origin.captured_ancestors.size() == capture->nodes.size();
    for (auto& stream : Stream::all()) {
      if (stream->capture != capture) continue;
      stream->capture = nullptr;
      stream->captured_ancestors.clear();
    }
    capture->origin = nullptr;
    raise_sticky_error();
    require(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
    require(joined, cudaErrorStreamCaptureUnjoined);
    *graph = new CUgraph_st{std::move(capture->nodes)};
  });
}

EXPORT CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return CUresult(call([&] { *graph = new CUgraph_st; }));
}

EXPORT cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, uint64_t) {
  return call([&] { *executable = new CUgraphExec_st{graph->nodes}; });
}

EXPORT cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t stream) {
  return call([&] { Stream::from_handle(stream); });
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return call([&] {
    Stream& stream = Stream::from_handle(handle);
    stream.replay(executable->nodes, executable->last_launch);  // CUDA orders a graph's launches
    executable->last_launch = stream.end();
  });
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return cleanup([&] { delete graph; });
}

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cleanup([&] { delete executable; });
}
