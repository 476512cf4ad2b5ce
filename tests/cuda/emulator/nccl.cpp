// NCCL, without a GPU. Each message is a file in $EMULATOR_MESSAGES, named by its sender, receiver and number.
// A send never waits. A receive waits in the calling thread, where the real one would wait on the GPU.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

struct ncclComm {
  std::string id;
  int rank, ranks;
  int splits = 0;
  std::map<int, long> sent, received;  // how many messages, by peer

  std::string file(int from, int to, long number) const {
    return std::string(getenv("EMULATOR_MESSAGES")) + "/" + id + "." + std::to_string(from) + "." +
           std::to_string(to) + "." + std::to_string(number);
  }

  void send(int to, const void* data, size_t bytes) {
    std::string path = file(rank, to, sent[to]++);
    std::ofstream(path + "~").write(static_cast<const char*>(data), bytes);
    rename((path + "~").c_str(), path.c_str());
  }

  void receive(int from, void* data, size_t bytes) {
    std::string path = file(from, rank, received[from]++);
    while (access(path.c_str(), F_OK)) usleep(100);
    while (std::filesystem::file_size(path) != bytes) pause();  // the ranks disagree; the real one hangs too
    std::ifstream(path).read(static_cast<char*>(data), bytes);
    unlink(path.c_str());
  }

  // With `stride` 0 every rank gets the same bytes; otherwise each gets its own part.
  void send_to_all(const void* data, size_t bytes, size_t stride = 0) {
    for (int to = 0; to < ranks; to++) send(to, static_cast<const char*>(data) + to * stride, bytes);
  }

  void receive_from_all(void* data, size_t bytes) {
    for (int from = 0; from < ranks; from++) receive(from, static_cast<char*>(data) + from * bytes, bytes);
  }

  template <class T>
  std::vector<T> all_gather(T mine) {
    std::vector<T> all(ranks);
    send_to_all(&mine, sizeof(T));
    receive_from_all(all.data(), sizeof(T));
    return all;
  }
};

namespace {

// Between ncclGroupStart and ncclGroupEnd, receives are put off until every send has been made.
thread_local int open_groups = 0;
thread_local std::vector<std::function<void()>> deferred;

ncclResult_t then(std::function<void()> receive) {
  open_groups ? deferred.push_back(receive) : receive();
  return ncclSuccess;
}

// Calls `use(T(), Sum())` with the type of an element, and the type that elements are added in.
auto with_type(ncclDataType_t type, auto use) {
  switch (type) {
    case ncclInt8: return use(int8_t(), int8_t());
    case ncclUint8: return use(uint8_t(), uint8_t());
    case ncclInt32: return use(int32_t(), int32_t());
    case ncclInt64: return use(int64_t(), int64_t());
    case ncclFloat16: return use(c10::Half(), float());
    case ncclBfloat16: return use(c10::BFloat16(), float());
    case ncclFloat32: return use(float(), float());
    case ncclFloat64: return use(double(), double());
    default: throw std::runtime_error("The CUDA emulator's NCCL does not know this data type.");
  }
}

size_t bytes(size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto element, auto) { return sizeof(element); });
}

template <class T>
T combine(T a, T b, ncclRedOp_t op) {
  return op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : op == ncclProd ? a * b : a + b;
}

void receive_and_reduce(ncclComm_t comm, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  with_type(type, [&]<class T, class Sum>(T, Sum) {
    std::vector<T> parts(count * comm->ranks);
    comm->receive_from_all(parts.data(), count * sizeof(T));
    for (size_t i = 0; i < count; i++) {
      Sum total = parts[i];
      for (int rank = 1; rank < comm->ranks; rank++) total = combine<Sum>(total, parts[rank * count + i], op);
      static_cast<T*>(output)[i] = op == ncclAvg ? total / comm->ranks : total;
    }
  });
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  long now = std::chrono::steady_clock::now().time_since_epoch().count();
  snprintf(id->internal, sizeof(id->internal), "%d-%ld", getpid(), now);
  return ncclSuccess;
}

// NCCL refuses two ranks on one GPU of one host. NCCL_HOSTID overrides which host it thinks that it is on.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, rank, ranks};
  int device;
  cudaGetDevice(&device);
  if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) {  // from the device's place in the list to its number
    for (; device > 0; device--) visible = strchr(visible, ',') + 1;
    device = atoi(visible);
  }
  size_t host = std::hash<std::string>()(getenv("NCCL_HOSTID") ?: "");
  auto places = (*comm)->all_gather(std::pair(host, device));
  return std::set(places.begin(), places.end()).size() < places.size() ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int*) {  // for nn.DataParallel
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < ranks; rank++) comms[rank] = new ncclComm{id.internal, rank, ranks};
  return ncclSuccess;
}

// Ranks of one colour form a new communicator, in the order of their keys.
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t*) {
  auto choices = comm->all_gather(std::pair(colour, key));
  int rank = 0, ranks = 0;
  for (int other = 0; other < comm->ranks; other++) {
    if (choices[other].first != colour) continue;
    ranks++;
    rank += std::pair(choices[other].second, other) < std::pair(key, comm->rank);
  }
  std::string id = comm->id + "-" + std::to_string(comm->splits++) + "-" + std::to_string(colour);
  *part = colour == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{id, rank, ranks};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks) {
  *ranks = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  open_groups++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--open_groups == 0)
    for (auto& receive : std::exchange(deferred, {})) receive();
  return ncclSuccess;
}

// Communication

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t) {
  comm->send(to, input, bytes(count, type));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t) {
  return then([=] { comm->receive(from, output, bytes(count, type)); });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (comm->rank == root) comm->send_to_all(input, bytes(count, type));
  return ncclRecv(output, count, type, root, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t) {
  comm->send(root, input, bytes(count, type));
  return comm->rank == root ? then([=] { receive_and_reduce(comm, output, count, type, op); }) : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  comm->send_to_all(input, bytes(count, type));
  return then([=] { receive_and_reduce(comm, output, count, type, op); });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  comm->send_to_all(input, bytes(count, type), bytes(count, type));
  return then([=] { receive_and_reduce(comm, output, count, type, op); });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t) {
  comm->send(root, input, bytes(count, type));
  return comm->rank == root ? then([=] { comm->receive_from_all(output, bytes(count, type)); }) : ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  comm->send_to_all(input, bytes(count, type));
  return then([=] { comm->receive_from_all(output, bytes(count, type)); });
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t) {
  comm->send_to_all(input, bytes(count, type), bytes(count, type));
  return then([=] { comm->receive_from_all(output, bytes(count, type)); });
}

}  // extern "C"
