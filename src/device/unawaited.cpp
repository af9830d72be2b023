#include "device/unawaited.hpp"

#include <fmt/format.h>

#include "support/fail.hpp"
#include "support/log.hpp"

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
  is_in_use_ = true;
  running_.push_back(entry);
  job_->progress->watch([this] { return watch(); });
  return entry;
}

bool UnawaitedOperations::have_ended() {
  if (running_.empty()) return true;
  const DeviceGuard current{Context(*job_)};
  std::deque<std::shared_ptr<const Entry>> unfinished;
  for (const std::shared_ptr<const Entry>& entry : running_) {
    // This throws NCCL's error, if it has one.
    static_cast<void>(entry->communicator->is_ready("an NCCL transfer"));
    if (!entry->end.is_done()) unfinished.push_back(entry);
  }
  if (unfinished.size() < running_.size()) {
    last_advance_ = clock_.now();
    has_warned_ = false;
  }
  running_ = std::move(unfinished);
  return running_.empty();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only distinit's own errors are expected.
bool UnawaitedOperations::watch() noexcept {
  Failure failure = failure_of([this] { static_cast<void>(have_ended()); });
  if (running_.empty()) return true;
  const Seconds timeout = job_->progress->timeout();
  if (failure.message.empty()) {
    const Seconds waited = clock_.now() - last_advance_;
    const bool has_deadline = timeout > Seconds::zero();
    const auto describe = [&](std::string_view problem) {
      return fmt::format(
          "{} {}: all ranks have made the call, but this rank's GPU has not finished it in {:.0f} "
          "s. "
          "Look for a fault of a GPU or of the network with NCCL_DEBUG=INFO",
          running_.front()->call, problem, waited.count());
    };
    if (waited > job_->progress->time_before_warning() && !std::exchange(has_warned_, true))
      log_alert(with_own_name(describe("is late")));
    if (!has_deadline || waited < timeout) return false;
    failure = {describe("timed out"), ErrorKind::timeout};
  }
  static_cast<void>(failure_of([&] { job_->progress->abandon(failure.kind, failure.message); }));
  return true;
}

}  // namespace distinit::detail::device
