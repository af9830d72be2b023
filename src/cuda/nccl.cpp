// Finds NCCL at run time, and implements the `Nccl` interface with it.

#include <nccl.h>

#include <bit>

#include "cuda/bindings.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

constexpr const char* nccl_name = "libnccl.so.2";
/// The first version of NCCL that has non-blocking communicators.
constexpr int oldest_nccl = 21400;
/// The first version that can abort several communicators in one group call.
constexpr int oldest_group_abort = 22200;
/// The first version that stores an unfinished call in its communicator. Older versions store it in
/// the calling thread.
constexpr int oldest_with_calls_in_communicator = 22700;

/// NCCL's functions, which are looked up in `library` when the struct is initialised.
struct NcclCalls {
  SharedLibrary library;
  DISTINIT_BOUND(ncclAllGather);
  DISTINIT_BOUND(ncclAllReduce);
  DISTINIT_BOUND(ncclBroadcast);
  DISTINIT_BOUND(ncclCommAbort);
  DISTINIT_BOUND(ncclCommDestroy);
  DISTINIT_BOUND(ncclCommFinalize);
  DISTINIT_BOUND(ncclCommGetAsyncError);
  DISTINIT_BOUND(ncclCommInitRankConfig);
  DISTINIT_BOUND(ncclGetErrorString);
  DISTINIT_BOUND(ncclGetLastError);
  DISTINIT_BOUND(ncclGetUniqueId);
  DISTINIT_BOUND(ncclGroupEnd);
  DISTINIT_BOUND(ncclGroupStart);
  DISTINIT_BOUND(ncclRecv);
  DISTINIT_BOUND(ncclSend);
};

/// Prefers the copy that a framework has already loaded, then `path`, then the system's copy.
SharedLibrary find_nccl(const std::string& path) {
  if (const SharedLibrary loaded = SharedLibrary::if_loaded(nccl_name)) return loaded;
  if (!path.empty()) {
    if (const SharedLibrary found = SharedLibrary::load(path.c_str())) return found;
  }
  if (const SharedLibrary found = SharedLibrary::load(nccl_name)) return found;
  throw GpuError(fmt::format(
      "cannot load NCCL ({}). Install it, or put its folder on LD_LIBRARY_PATH.", dlerror()));
}

std::string nccl_version_text(int code) {
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

int supported_version_of(const SharedLibrary& library) {
  int code = 0;
  library.call("ncclGetVersion", &code);
  if (code < oldest_nccl)
    throw GpuError(
        fmt::format("NCCL is older than {}. Install a newer one.", nccl_version_text(oldest_nccl)));
  return code;
}

/// Translates each call of `Nccl` into calls of the library, and their errors into `GpuError`. All
/// communicators are non-blocking, so a call may return before NCCL has queued its work. The caller
/// then polls `is_ready`, which lets it give up at a deadline.
class LoadedNccl final : public Nccl, private NcclCalls {
 public:
  LoadedNccl(const SharedLibrary& found, int version) : NcclCalls{found}, version_(version) {}

  std::string version() override { return nccl_version_text(version_); }
  bool keeps_calls_by_thread() override { return version_ < oldest_with_calls_in_communicator; }

  NcclId make_id() override {
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return std::bit_cast<NcclId>(id);
  }

  void start(NcclHandle& comm, const NcclId& id, int rank, int size,
             [[maybe_unused]] int most_channels) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 17, 0)
    if (most_channels > 0) config.maxCTAs = most_channels;
#endif
    ncclComm_t started = nullptr;
    const ncclResult_t result =
        ncclCommInitRankConfig(&started, size, std::bit_cast<ncclUniqueId>(id), rank, &config);
    comm = started;
    check(result, "starting NCCL");
  }

  bool is_ready(NcclHandle comm, std::string_view action) override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(typed(comm), &state), "ncclCommGetAsyncError");
    check(state, action);
    return state == ncclSuccess;
  }

  void check(int result, std::string_view action) override {
    if (!has_failed(result)) return;
    const char* const last = ncclGetLastError(nullptr);
    const std::string_view details = trimmed(last != nullptr ? last : "");
    throw GpuError(fmt::format("{} failed: {} (NCCL error {}){}{}. NCCL_DEBUG=INFO shows more.",
                               action, ncclGetErrorString(static_cast<ncclResult_t>(result)),
                               result, details.empty() ? "" : ": ", details));
  }

  void move(NcclHandle comm, std::span<const Move> moves, Stream stream) override {
    check(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t queue_error = ncclSuccess;
    for (const Move& one : moves) {
      const ncclResult_t result = queue(one, typed(comm), static_cast<cudaStream_t>(stream));
      if (has_failed(result)) queue_error = result;
    }
    // The group is closed even after an error, because NCCL would defer an abort in an open group.
    const ncclResult_t result = ncclGroupEnd();
    check(has_failed(queue_error) ? queue_error : result, "an NCCL transfer");
  }

  void add_doubles(NcclHandle comm, Address values, std::size_t count, Stream stream) override {
    void* const start = pointer_to<void>(values);
    check(ncclAllReduce(start, start, count, ncclDouble, ncclSum, typed(comm),
                        static_cast<cudaStream_t>(stream)),
          "ncclAllReduce");
  }

  void finalize(NcclHandle comm) override {
    check(ncclCommFinalize(typed(comm)), "ncclCommFinalize");
  }
  void destroy(NcclHandle comm) override { check(ncclCommDestroy(typed(comm)), "ncclCommDestroy"); }

  void abort(std::span<const NcclHandle> comms) noexcept override {
    const bool is_grouped = version_ >= oldest_group_abort;
    if (is_grouped) ncclGroupStart();
    for (NcclHandle comm : comms) ncclCommAbort(typed(comm));
    if (is_grouped) ncclGroupEnd();
  }

 private:
  static ncclComm_t typed(NcclHandle comm) { return static_cast<ncclComm_t>(comm); }
  static bool has_failed(int result) { return result != ncclSuccess && result != ncclInProgress; }

  ncclResult_t queue(const Move& one, ncclComm_t comm, cudaStream_t stream) const {
    const void* const from = pointer_to<const void>(one.from);
    void* const to = pointer_to<void>(one.to);
    switch (one.kind) {
      case Move::Kind::send:
        return ncclSend(from, one.bytes, ncclUint8, one.peer, comm, stream);
      case Move::Kind::receive:
        return ncclRecv(to, one.bytes, ncclUint8, one.peer, comm, stream);
      case Move::Kind::broadcast:
        return ncclBroadcast(from, to, one.bytes, ncclUint8, one.peer, comm, stream);
      case Move::Kind::allgather:
        return ncclAllGather(from, to, one.bytes, ncclUint8, comm, stream);
      default:
        return ncclSuccess;
    }
  }

  int version_;
};

}  // namespace

Nccl& load_nccl(const std::string& path) {
  const SharedLibrary library = find_nccl(path);
  return *new LoadedNccl(library, supported_version_of(library));
}

}  // namespace distinit::detail::device
