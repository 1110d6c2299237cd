// Reports what the simulator finds, so that no `except` and no ignored error code can hide it.
#include <fcntl.h>
#include <unistd.h>

#include "sim.h"

namespace sim {

constexpr int FAULTS_REPORTED = 20;  // By one process. One missing wait causes hundreds.

static int faults_reported = 0;
static thread_local bool stack_wanted = false;
static thread_local std::string refusal = "an error of the simulated device";

// While a test expects faults, they are collected here and do not fail the run.
static bool expecting = false;
static std::string expected;

void fault(const std::string &message) {
  Locked locked;
  if (expecting) {
    expected += message + "\n";
    return;
  }
  if (faults_reported++ >= FAULTS_REPORTED) return;
  std::string line = "FAKEGPU, process " + std::to_string(getpid()) + ": " + message + "\n";
  fputs(line.c_str(), stderr);
  stack_wanted = true;
  if (const char *folder = getenv("FAKE_FOLDER")) {
    int file = open((std::string(folder) + "/faults").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    dprintf(file, "%s", line.c_str());
    close(file);
  }
}

void show_python_stack() {
  if (stack_wanted && sim_print_stack) sim_print_stack();
  stack_wanted = false;
}

int refuse(int code, const std::string &message) {
  refusal = message;
  return code;
}

const char *last_refusal() { return refusal.c_str(); }

}  // namespace sim

using namespace sim;

extern "C" {

void sim_unknown_call(const char *name) {
  std::string message = std::string("the simulator does not know the call ") + name;
  fault(message);
  refuse(0, message);
}

void sim_fault(const char *message) {
  fault(message);
  refuse(0, message);
}

// Starts or stops collecting faults, and returns those that have been collected.
const char *sim_expect_faults(bool from_now_on) {
  Locked locked;
  if (from_now_on) expected.clear();
  expecting = from_now_on;
  return expected.c_str();
}

int64_t sim_count(int which) { return counts[which]; }

// Every error is returned by the call that met it, so none is left to ask for.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

const char *cudaGetErrorString(cudaError_t) { return last_refusal(); }
const char *cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }

CUresult cuGetErrorString(CUresult, const char **text) {
  *text = last_refusal();
  return CUDA_SUCCESS;
}

int cuptiGetResultString(int, const char **text) {
  *text = "the simulator has no profiler";
  return 0;
}

// torch asks for the driver's log, to add it to errors. This driver keeps none.
CUresult cuLogsRegisterCallback(CUlogsCallback, void *, CUlogsCallbackHandle *handle) {
  *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }
}
