// Streams and events, as vector clocks.
//
// An operation is ordered after another only if the program said so: both are on one stream, or an
// event leads from one to the other, or the host waited for the first before it issued the second.
// That the simulator happened to run them in turn counts for nothing.
#include <dlfcn.h>

#include <chrono>

#include "sim.h"

namespace sim {

// A real driver blocks the host when about this many launches are queued. So an event that has
// this many behind it has finished, whatever else is known.
constexpr uint64_t QUEUE_DEPTH = 1024;

// A host that asks this often with nothing issued in between is taken to be waiting in a loop.
// torch's own bookkeeping asks once for each tensor of a group, or each pinned allocation.
constexpr int POLLS_OF_A_LOOP = 100;
constexpr double PATIENCE_MS = 200;  // So is one that goes on asking for this long.

// torch's NCCL watchdog asks all the time, so any pause of the host would look like a wait. What it
// hears must still be true: torch 2.16 skips the wait for a collective that it has seen finish.
constexpr double WATCHDOG_PATIENCE_MS = 3000;

constexpr size_t UNUSED = SIZE_MAX;

struct Stream {
  int device = 0;
  int priority = 0;
  size_t index = UNUSED;  // In every clock. torch creates far more streams than it uses.
  Clock clock;            // What will have finished when the stream's last operation has.
};

struct Event {
  Clock clock;
  double milliseconds = 0;
  uint64_t recorded_at = 0;        // The value of `issued` then.
  uint64_t polled_at = UINT64_MAX;  // The same, when the host last asked and was told "not yet".
  int polls = 0;                    // How often it has asked since `issued` last moved.
  double first_poll = 0;            // When it first did, in milliseconds.
};

static Stream default_streams[MAX_DEVICES];
static std::vector<Stream *> used_streams;
static Clock host_clock;
static uint64_t issued = 0;  // Operations on all streams.
static thread_local bool thread_has_issued = false;

static double milliseconds_now() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

static uint64_t reading(const Clock &clock, size_t stream) {
  return stream < clock.size() ? clock[stream] : 0;
}

static void join(Clock &clock, const Clock &other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

static bool host_knows(const Clock &clock) {
  for (size_t i = 0; i < clock.size(); i++)
    if (clock[i] > reading(host_clock, i)) return false;
  return true;
}

static void host_learns(const Clock &clock) {
  join(host_clock, clock);
  release_finished_guards();
}

static Stream &stream_of(void *handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) return default_streams[current_device];
  return *static_cast<Stream *>(handle);
}

static void host_blocks_until(const Clock &clock) {
  host_learns(clock);
  counts[SYNC]++;
  const Stream &compute = default_streams[current_device];
  if (reading(compute.clock, compute.index) <= reading(host_clock, compute.index)) counts[DRAIN]++;
}

Operation issue(void *handle, const char *name) {
  Locked locked;
  Stream &stream = stream_of(handle);
  if (stream.index == UNUSED) {
    if (handle == nullptr || handle == cudaStreamLegacy) stream.device = current_device;
    stream.index = used_streams.size();
    used_streams.push_back(&stream);
  }
  join(stream.clock, host_clock);
  if (stream.clock.size() <= stream.index) stream.clock.resize(stream.index + 1);
  issued++;
  thread_has_issued = true;
  return {stream.index, ++stream.clock[stream.index], name};
}

bool ordered_before(const Operation &earlier, const Operation &latest_on_its_stream) {
  const Clock &clock = used_streams[latest_on_its_stream.stream]->clock;
  return earlier.number <= reading(clock, earlier.stream);
}

bool host_knows_finished(const Operation &operation) {
  Locked locked;
  return operation.number <= reading(host_clock, operation.stream);
}

// This waits for all that the operation's stream has been given.
void host_waits_for(const Operation &operation) {
  Locked locked;
  if (operation.number) host_blocks_until(used_streams[operation.stream]->clock);
}

void host_waits_for_device() {
  Locked locked;
  Clock all;
  for (const Stream *stream : used_streams)
    if (stream->device == current_device) join(all, stream->clock);
  host_blocks_until(all);
}

std::string describe(const Operation &operation) {
  const Stream *stream = used_streams[operation.stream];
  bool is_default = stream == &default_streams[stream->device];
  std::string place = is_default ? "the default stream" : "stream " + std::to_string(stream->index);
  return std::string(operation.name) + " on " + place;
}

// Whether this is a thread like that of torch's NCCL watchdog, which only looks on.
static bool on_watchdog_thread() {
  static auto python_state = (void *(*)())dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
  return !thread_has_issued && !python_state();
}

// The device is as slow as it can be, since "finished" orders all later work and would hide races.
// It catches up only for a host that keeps asking and issues nothing, or does so for a while.
static cudaError_t poll(Event &event) {
  if (host_knows(event.clock)) return cudaSuccess;
  if (event.polled_at != issued) {
    event.polled_at = issued;
    event.polls = 0;
    event.first_poll = milliseconds_now();
  }
  double patience = on_watchdog_thread() ? WATCHDOG_PATIENCE_MS : PATIENCE_MS;
  bool is_waiting =
      ++event.polls >= POLLS_OF_A_LOOP || milliseconds_now() - event.first_poll > patience;
  if (!is_waiting && issued - event.recorded_at < QUEUE_DEPTH) return cudaErrorNotReady;
  host_learns(event.clock);
  return cudaSuccess;
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority) {
  if (flags != cudaStreamNonBlocking) {
    fault("the simulator does not know streams that wait for the default stream");
    return cudaErrorNotSupported;
  }
  touch_context();
  *handle = reinterpret_cast<cudaStream_t>(new Stream{current_device, priority});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
  *priority = stream_of(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Locked locked;
  join(stream_of(handle).clock, reinterpret_cast<Event *>(event)->clock);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Locked locked;
  host_blocks_until(stream_of(handle).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Locked locked;
  static Event last_asked;
  const Clock &clock = stream_of(handle).clock;
  if (last_asked.clock != clock) last_asked = Event{clock, 0, issued};
  return poll(last_asked);
}

cudaError_t cudaDeviceSynchronize() {
  host_waits_for_device();
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event *>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Locked locked;
  counts[EVENT]++;
  *reinterpret_cast<Event *>(event) = Event{stream_of(handle).clock, milliseconds_now(), issued};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Locked locked;
  return poll(*reinterpret_cast<Event *>(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Locked locked;
  host_blocks_until(reinterpret_cast<Event *>(event)->clock);
  return cudaSuccess;
}

// This is the host's time, so that code which divides by it works. It says nothing of a GPU.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Locked locked;
  const Event &first = *reinterpret_cast<Event *>(start);
  const Event &second = *reinterpret_cast<Event *>(end);
  if (!(host_knows(first.clock) && host_knows(second.clock)))
    return cudaError_t(refuse(cudaErrorNotReady, "an event was timed before it had finished"));
  *milliseconds = second.milliseconds - first.milliseconds;
  return cudaSuccess;
}

// No stream is ever captured, since the simulator knows no call that begins a capture.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *) {
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  static thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(current, *mode);
  return cudaSuccess;
}
}
