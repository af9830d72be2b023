// libnccl.so.2 for the mock runtime, with non-blocking communicators only. Messages are files,
// and a send ends only when it has been received, so exchanges that are not grouped deadlock.
//   MOCK_FOLDER        holds the messages, and "nccl.log" if set
//   MOCK_NCCL_VERSION  its version code: that of nccl.h
//   MOCK_ONE_QUEUE     if 1, a transfer that has started holds up other communicators'
//   MOCK_NCCL_FAULT    id-error, start-error, start-hang, transfer-error, transfer-hang,
//                          abort-hang (with a transfer-error) or bad-sum

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "gpu.hpp"
#include "machine.hpp"
#include "support/immortal.hpp"

namespace fs = std::filesystem;
using namespace distinit::mock;

struct ncclComm {
  fs::path folder;
  int rank = 0;
  int size = 0;
  int device = 0;
  /// It counts as taking 1 MiB for each channel to each peer that it has sent to.
  int channels = 0;
  ncclResult_t state = ncclInProgress;
  /// What the last call left to do. It starts after a few polls, to catch those who do not wait.
  std::function<ncclResult_t()> pending{};
  /// Its groups that are on a stream.
  int running = 0;
  bool finalized = false;
  bool gone = false;
  /// How many have been sent to each peer, and received from it.
  std::map<int, int> sent{};
  std::map<int, int> received{};
};

namespace {

struct Transfer {
  fs::path file;
  bool is_send;
  void* data;
  std::size_t bytes;
  /// A receive then appends to this instead.
  std::string* collected = nullptr;
  bool has_begun = false;
};

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  std::vector<Use> uses;
  std::function<void()> afterwards;
  std::vector<ncclComm*> aborted;
};

thread_local Group group;
const char* last_message = "";

int version() { return number("MOCK_NCCL_VERSION", 0, NCCL_VERSION_CODE); }

bool has_fault(const char* fault) { return setting("MOCK_NCCL_FAULT", 0, "") == fault; }

void note(const std::string& event) {
  const std::string folder = setting("MOCK_FOLDER", 0, "");
  if (!folder.empty()) std::ofstream(folder + "/nccl.log", std::ios::app) << event + "\n";
}

void write_whole(const fs::path& file, const void* data, std::size_t bytes) {
  const fs::path draft = file.string() + ".draft";
  std::ofstream(draft).write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
  fs::rename(draft, file);
}

std::string read_whole(const fs::path& file) {
  std::string content(fs::file_size(file), '\0');
  std::ifstream(file).read(content.data(), std::ssize(content));
  return content;
}

fs::path mark(const ncclComm& comm, const char* phase, int rank) {
  return comm.folder / fmt::format("{}-{}", phase, rank);
}

ncclResult_t meet_peers(const ncclComm& comm) {
  if (has_fault("start-hang")) return ncclInProgress;
  if (has_fault("start-error")) {
    last_message = "socketStartConnect: Connection refused";
    return ncclSystemError;
  }
  std::set<std::string> gpus;
  for (int peer = 0; peer < comm.size; ++peer) {
    if (!fs::exists(mark(comm, "gpu", peer))) return ncclInProgress;
    gpus.insert(read_whole(mark(comm, "gpu", peer)));
  }
  if (fs::exists(mark(comm, "gpu", comm.size))) misuse("ranks disagree on the communicator's size");
  if (std::ssize(gpus) == comm.size) return ncclSuccess;
  last_message = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

void require_ready(const ncclComm* comm) {
  const auto lock = lock_gpu();
  if (has_unloaded()) misuse("a call after CUDA has unloaded");
  if (comm == nullptr || comm->gone) misuse("a call on a communicator that is gone");
  if (comm->state == ncclInProgress) misuse("a call on a communicator that is busy");
}

ncclResult_t defer(ncclComm& comm, std::function<ncclResult_t()> work) {
  const auto lock = lock_gpu();
  thread_local const ncclComm* earlier = nullptr;
  if (version() < 22700 && earlier != nullptr && earlier != &comm && !earlier->gone &&
      earlier->state == ncclInProgress) {
    misuse("before NCCL 2.27, a thread can have only one call in progress");
  }
  earlier = &comm;
  comm.pending = std::move(work);
  return comm.state = ncclInProgress;
}

bool progress(Transfer& transfer) {
  const bool has_begun = std::exchange(transfer.has_begun, true);
  const std::size_t bytes = is_dry() ? 0 : transfer.bytes;
  if (transfer.is_send) {
    if (has_begun) return !fs::exists(transfer.file);
    const Window window(transfer.data);
    write_whole(transfer.file, transfer.data, bytes);
    return false;
  }
  if (!has_begun && transfer.collected == nullptr) poison(transfer.data, transfer.bytes);
  if (!fs::exists(transfer.file)) return false;
  const std::string content = read_whole(transfer.file);
  if (content.size() != bytes) misuse("a send and its receive differ in size");
  if (transfer.collected != nullptr) {
    transfer.collected->append(content);
  } else {
    const Window window(transfer.data);
    std::memcpy(transfer.data, content.data(), bytes);
  }
  fs::remove(transfer.file);
  return true;
}

/// Like NCCL's kernel, it ends early only when the communicator is aborted.
bool run_group(Group& work) {
  if (work.comm->gone) return true;
  if (counter("holds transfers") != 0) return false;
  // As when streams share a hardware queue: the first kernel to start holds up the others.
  static const ncclComm* at_the_head = nullptr;
  if (number("MOCK_ONE_QUEUE", 0, 0) != 0) {
    if (at_the_head != nullptr && at_the_head != work.comm) return false;
    at_the_head = work.comm;
  }
  const bool fails = has_fault("transfer-error") || has_fault("abort-hang");
  if (fails) {
    last_message = "socketProgress: Connection closed by remote peer";
    work.comm->state = ncclRemoteError;
  }
  if (fails || has_fault("transfer-hang")) return false;
  std::vector<Transfer> left;
  for (Transfer& transfer : work.transfers) {
    if (!progress(transfer)) left.push_back(transfer);
  }
  work.transfers = std::move(left);
  if (!work.transfers.empty()) return false;
  if (work.afterwards) work.afterwards();
  --work.comm->running;
  at_the_head = nullptr;
  return true;
}

void join_group(const Use& use, ncclComm* comm, cudaStream_t stream) {
  require_ready(comm);
  if (comm->finalized) misuse("a transfer after ncclCommFinalize");
  if (stream == cudaStreamPerThread) misuse("NCCL's own thread has another per-thread stream");
  if (group.comm != nullptr && (group.comm != comm || group.stream != stream)) {
    misuse("a group spans communicators or streams");
  }
  const std::optional<Allocation> memory = allocation_at(use.start);
  if (!memory || memory->device.value_or(comm->device) != comm->device)
    misuse("a buffer is not on NCCL's device");
  group.comm = comm;
  group.stream = stream;
  group.uses.push_back(use);
}

void add_transfer(Transfer transfer, int peer, ncclComm* comm, cudaStream_t stream) {
  join_group({transfer.data, transfer.bytes, !transfer.is_send}, comm, stream);
  if (peer < 0 || peer >= comm->size) misuse("a peer outside the communicator");
  if (const auto lock = lock_gpu(); transfer.is_send && !comm->sent.contains(peer))
    counter("MiB of NCCL") += comm->channels;
  transfer.file =
      comm->folder / (transfer.is_send
                          ? fmt::format("{}-{}-{}", comm->rank, peer, comm->sent[peer]++)
                          : fmt::format("{}-{}-{}", peer, comm->rank, comm->received[peer]++));
  group.transfers.push_back(std::move(transfer));
}

/// An abort waits for the whole device, so it must come with that of every communicator in use.
void abort_together(const std::vector<ncclComm*>& comms) {
  while (has_fault("abort-hang")) pause();
  const auto lock = lock_gpu();
  for (ncclComm* const comm : comms) {
    if (std::exchange(comm->gone, true)) misuse("an abort of what is gone");
    note("abort");
  }
  for (const ncclComm* const other : distinit::detail::immortal<std::vector<ncclComm*>>()) {
    if (!other->gone && other->running > 0)
      misuse("an abort waits for another communicator's kernel");
  }
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  if (type != ncclUint8 && type != ncclDouble) misuse("a type that the mock lacks");
  return count * (type == ncclDouble ? sizeof(double) : 1);
}

void add_up(const std::string& addends, void* result, std::size_t count) {
  std::vector<double> sums(count, has_fault("bad-sum") ? 1.0 : 0.0);
  for (std::size_t i = 0; i < addends.size() / sizeof(double); ++i) {
    double addend = 0;
    std::memcpy(&addend, &addends[i * sizeof addend], sizeof addend);
    sums[i % count] += addend;
  }
  const Window window(result);
  std::memcpy(result, sums.data(), count * sizeof(double));
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* code) {
  *code = version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t code) {
  return code == ncclRemoteError ? "remote process exited or there was a network error"
                                 : "unhandled error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_message; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (has_fault("id-error")) return ncclSystemError;
  std::string folder = setting("MOCK_FOLDER", 0, DEFAULT_FOLDER) + "/nccl-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ncclSystemError;
  *id = {};
  fs::path(folder).filename().string().copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config == nullptr || config->size != sizeof *config || config->blocking != 0) {
    misuse("a communicator that blocks, and so has no deadline");
  }
  const fs::path folder = fs::path(setting("MOCK_FOLDER", 0, DEFAULT_FOLDER)) / id.internal;
  if (id.internal[0] == '\0' || !fs::exists(folder)) misuse("an id that NCCL did not make");
  if (rank < 0 || rank >= size) return ncclInvalidArgument;
  int device = 0;
  cudaDeviceProp properties{};
  if (cudaGetDevice(&device) != cudaSuccess || cudaSetDevice(device) != cudaSuccess ||
      cudaGetDeviceProperties(&properties, device) != cudaSuccess) {
    return ncclUnhandledCudaError;
  }

  // Kept after its end, so that a late call is noticed.
  ncclComm& made =
      *new ncclComm{.folder = folder,
                    .rank = rank,
                    .size = size,
                    .device = device,
                    .channels = config->maxCTAs == NCCL_CONFIG_UNDEF_INT ? 32 : config->maxCTAs};
  const auto lock = lock_gpu();
  distinit::detail::immortal<std::vector<ncclComm*>>().push_back(&made);
  if (fs::exists(mark(made, "gpu", rank))) misuse("two ranks with one number");
  const std::string gpu = fmt::format(
      "{} {}", setting("NCCL_HOSTID", 0, std::to_string(machine_number())), properties.pciBusID);
  write_whole(mark(made, "gpu", rank), gpu.data(), gpu.size());
  note("start");
  *comm = &made;
  return defer(made, [&made] { return meet_peers(made); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto lock = lock_gpu();
  if (comm == nullptr || comm->gone) misuse("a poll of a communicator that is gone");
  if (comm->state == ncclInProgress && one_time_in(3)) comm->state = comm->pending();
  *state = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) misuse("ncclGroupEnd without ncclGroupStart");
  if (--group.depth > 0) return ncclSuccess;
  const Group work = std::exchange(group, {});
  if (!work.aborted.empty()) abort_together(work.aborted);
  if (work.comm == nullptr) return ncclSuccess;
  const auto lock = lock_gpu();
  // A transfer may fail just after a poll. NCCL then answers the next call with that error.
  if (work.comm->state != ncclSuccess) return work.comm->state;
  const auto launch = [work] {
    ++counter("groups");
    ++work.comm->running;
    enqueue(stream_of(work.stream), "an NCCL group", work.uses,
            [running = work]() mutable { return run_group(running); });
    return ncclSuccess;
  };
  return one_time_in(4) ? launch() : defer(*work.comm, launch);
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  add_transfer({{}, true, const_cast<void*>(data), bytes_of(count, type)}, peer, comm, stream);
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  ncclGroupStart();
  add_transfer({{}, false, data, bytes_of(count, type)}, peer, comm, stream);
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void* data, void* result, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size && root == comm->rank; ++peer) {
    if (peer != root || data != result) ncclSend(data, count, type, peer, comm, stream);
  }
  if (root != comm->rank || data != result) ncclRecv(result, count, type, root, comm, stream);
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void* data, void* result, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int root = 0; root < comm->size; ++root) {
    void* const place = static_cast<std::byte*>(result) + root * bytes_of(count, type);
    ncclBroadcast(data, place, count, type, root, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* data, void* result, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclDouble || operation != ncclSum) misuse("a reduction that the mock lacks");
  require_ready(comm);
  const auto addends = std::make_shared<std::string>();
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; ++peer) {
    ncclSend(data, count, type, peer, comm, stream);
    add_transfer({{}, false, result, bytes_of(count, type), addends.get()}, peer, comm, stream);
  }
  group.afterwards = [=] { add_up(*addends, result, count); };
  return ncclGroupEnd();
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  require_ready(comm);
  if (const auto lock = lock_gpu(); comm->running > 0)
    misuse("the end of a communicator that is in use");
  comm->finalized = true;
  write_whole(mark(*comm, "quiet", comm->rank), "", 0);
  return defer(*comm, [comm] {
    if (comm->rank > 0) return fs::exists(comm->folder) ? ncclInProgress : ncclSuccess;
    for (int peer = 0; peer < comm->size; ++peer) {
      if (!fs::exists(mark(*comm, "quiet", peer))) return ncclInProgress;
    }
    fs::remove_all(comm->folder);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  require_ready(comm);
  if (!comm->finalized) misuse("ncclCommDestroy blocks unless ncclCommFinalize has ended");
  comm->gone = true;
  note("destroy");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  group.aborted.push_back(comm);
  return ncclGroupEnd();
}

}  // extern "C"
