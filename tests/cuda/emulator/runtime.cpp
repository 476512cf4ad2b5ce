// The CUDA runtime, without a GPU. Preloaded, these functions take the place of libcudart's.
// Device memory is host memory, and all work has finished by the time that its call returns.
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace {

struct Model {
  const char* name;  // the kit recognises an emulated GPU by the first word
  int major, minor;  // compute capability
  size_t gib;
};

const Model& model() {
  static const std::map<std::string, Model> models = {
      {"a100", {"Emulated A100-SXM4-40GB", 8, 0, 40}},
      {"t4", {"Emulated Tesla T4", 7, 5, 15}},
      {"v100", {"Emulated Tesla V100-SXM2-16GB", 7, 0, 16}},
      {"p100", {"Emulated Tesla P100-PCIE-16GB", 6, 0, 16}},  // this torch has no kernels for it
  };
  return models.at(getenv("EMULATOR_GPU"));
}

int visible_gpus() {
  int gpus = atoi(getenv("EMULATOR_GPUS"));
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return gpus;
  int listed = isdigit(visible[0]) ? 1 : 0;
  for (const char* letter = visible; listed && *letter; letter++) listed += *letter == ',';
  return std::min(gpus, listed);
}

thread_local int current_device = 0;
pid_t initialised_by = 0;  // as with the real driver, a forked child of this process cannot use CUDA

constexpr int PINNED = -1;  // in place of a device: page-locked host memory
struct Allocation {
  size_t bytes;
  int device;
};
std::mutex allocations_lock;
auto& allocations = *new std::map<const char*, Allocation>;  // never destroyed: torch frees at exit

size_t free_bytes(int device) {
  size_t left = model().gib << 30;
  for (auto& [_, allocation] : allocations)
    if (allocation.device == device) left -= allocation.bytes;
  return left;
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  std::lock_guard guard(allocations_lock);
  bytes = std::max<size_t>(bytes, 1);
  if (device != PINNED && bytes > free_bytes(device)) return cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  allocations[static_cast<char*>(*pointer)] = {bytes, device};
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  std::lock_guard guard(allocations_lock);
  if (auto entry = allocations.extract(static_cast<char*>(pointer))) munmap(pointer, entry.mapped().bytes);
  return cudaSuccess;
}

cudaError_t copy(void* to, const void* from, size_t bytes) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

// Most of the runtime's functions give their result through a pointer.
template <class T, class Value>
cudaError_t answer(T* result, Value value) {
  if (result) *result = value;
  return cudaSuccess;
}

using Clock = std::chrono::steady_clock;
int succeed() { return 0; }

}  // namespace

struct CUstream_st {};
struct CUevent_st {
  Clock::time_point recorded;
};

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  if (getenv("EMULATOR_BROKEN_DRIVER")) return cudaErrorSystemDriverMismatch;
  if (initialised_by && initialised_by != getpid()) return cudaErrorInitializationError;
  initialised_by = getpid();
  *count = visible_gpus();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  return device < visible_gpus() ? answer(&current_device, device) : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, model().name);
  properties->major = model().major;
  properties->minor = model().minor;
  properties->totalGlobalMem = model().gib << 30;
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->uuid.bytes[15] = device + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02d:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 0); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, current_device); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return allocate(pointer, bytes, PINNED); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard guard(allocations_lock);
  *total = model().gib << 30;
  return answer(free, free_bytes(current_device));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard guard(allocations_lock);
  *attributes = {};
  auto after = allocations.upper_bound(static_cast<const char*>(pointer));
  if (after == allocations.begin()) return cudaSuccess;
  auto& [start, allocation] = *std::prev(after);
  if (pointer < start + allocation.bytes) {
    attributes->type = allocation.device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(allocation.device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return copy(to, from, bytes);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) {
  return copy(to, from, bytes);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new CUstream_st);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

// Events read the host's clock

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new CUevent_st); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return answer(&event->recorded, Clock::now()); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return answer(ms, std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count());
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

// Kernels. kernels.cpp replaces torch's, so one that arrives here is a gap in the emulator.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  throw std::runtime_error("The CUDA emulator cannot run this operator: it launched a real kernel.");
}
cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t on) {
  return cudaLaunchKernel(kernel, grid, block, args, shared, on);
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

// The little that torch asks of the driver itself

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = reinterpret_cast<void*>(succeed);
  return answer(status, cudaDriverEntryPointSuccess);
}
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, initialised_by == getpid());
}
int cuCtxGetCurrent(void** context) { return answer(context, &initialised_by); }

}  // extern "C"
