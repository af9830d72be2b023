#include "device/unawaited.hpp"

#include <fmt/format.h>

#include "support/fail.hpp"

namespace distinit::detail::device {

struct UnawaitedOperations::Entry final : QueuedOnGpu {
  Entry(const OwnGpu& own_gpu, const Communicator* used, std::string description)
      : gpu(&own_gpu), communicator(used), end(own_gpu), call(std::move(description)) {}

  void precede(Stream stream) const override {
    const DeviceGuard current(gpu->dist());
    end.precede(stream);
  }

  void wait() const override {
    const DeviceGuard current(gpu->dist());
    end.wait();
  }

  const OwnGpu* gpu;
  const Communicator* communicator;
  Event end;
  std::string call;
};

std::shared_ptr<const QueuedOnGpu> UnawaitedOperations::add(const Communicator* communicator,
                                                            Stream stream, std::string call) {
  const auto entry =
      std::make_shared<Entry>(OwnGpu::of(Context(*job_)), communicator, std::move(call));
  entry->end.record(stream);
  // A single rank's work waits for no peer, and no fault can leave it half done.
  if (communicator == nullptr) return entry;
  if (running_.empty()) last_advance_ = clock_.now();
  running_.push_back(entry);
  job_->progress->watch([this] { return watch(); });
  return entry;
}

bool UnawaitedOperations::have_ended() {
  if (running_.empty()) return true;
  const DeviceGuard current{Context(*job_)};
  const std::size_t ended = std::erase_if(running_, [](const std::shared_ptr<const Entry>& entry) {
    // This throws NCCL's error, if it has one.
    static_cast<void>(entry->communicator->is_ready("an NCCL transfer"));
    return entry->end.is_done();
  });
  if (ended > 0) last_advance_ = clock_.now();
  return running_.empty();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only distinit's own errors are expected.
bool UnawaitedOperations::watch() noexcept {
  Failure failure = failure_of([this] { static_cast<void>(have_ended()); });
  if (running_.empty()) return true;
  const Seconds timeout = job_->progress->timeout();
  if (failure.message.empty()) {
    if (timeout == Seconds::zero() || clock_.now() - last_advance_ < timeout) return false;
    failure = {
        fmt::format("{} timed out: all ranks have made the call, but this rank's GPU has not "
                    "finished it in {:.0f} s. Look for a fault of a GPU or of the network "
                    "with NCCL_DEBUG=INFO, or raise collective_timeout",
                    running_.front()->call, timeout.count()),
        ErrorKind::timeout};
  }
  static_cast<void>(failure_of([&] { job_->progress->abandon(failure.kind, failure.message); }));
  return true;
}

}  // namespace distinit::detail::device
