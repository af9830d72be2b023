#include "device/communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <future>
#include <list>
#include <thread>

#include "device/unawaited.hpp"
#include "support/mix.hpp"

namespace distinit::detail::device {
namespace {

using namespace std::chrono_literals;

constexpr auto longest_abort = 20s;
/// How long the queued transfers may go on after a fault.
constexpr auto longest_last_transfer = 3s;

/// Prints the job's fault, which may be empty, and `reason`. It bypasses the log handler, which may
/// be waiting for a thread that is stuck.
[[noreturn]] void end_process(const std::string& cause, std::string_view reason) {
  const std::string message = with_own_name(fmt::format("{}, so the process ends here", reason));
  std::fprintf(stderr, "distinit: error: %s%s%s\n", cause.c_str(), cause.empty() ? "" : "\n  ",
               message.c_str());
  _exit(1);
}

/// An attachment of the job, which owns its communicators and their streams. It aborts them at a
/// fault, and otherwise destroys them in an orderly way when the job ends.
class NcclResources {
 public:
  explicit NcclResources(Job& job)
      : job_(&job), unawaited_(&job.attachments.get<UnawaitedOperations>(job)) {
    job.progress->set_fault_handler([this](const Fault& fault) { abort(fault.message); });
    job.teardown_steps.emplace_back([this](bool together) { end(together); });
  }

  std::list<Communicator> communicators;
  std::vector<Stream> streams;

 private:
  /// Transfers that are queued usually end by themselves, since all ranks have made their calls.
  bool do_transfers_end_soon() {
    bool have_ended = false;
    static_cast<void>(failure_of([&] {
      const OwnGpu& gpu = OwnGpu::of(Context(*job_));
      const DeviceGuard current(gpu.dist());
      std::list<Event> ends;
      for (Stream stream : streams) ends.emplace_back(gpu).record(stream);
      const Clock::time_point deadline = Clock::now() + longest_last_transfer;
      while (!have_ended && Clock::now() < deadline) {
        std::this_thread::sleep_for(1ms);
        have_ended = unawaited_->have_ended() && std::ranges::all_of(ends, &Event::is_done);
      }
    }));
    return have_ended;
  }

  /// NCCL or the driver may hang in an abort, and cannot be interrupted. A timer then ends the
  /// process.
  // NOLINTNEXTLINE(bugprone-exception-escape): without the timer, ending is the safe way out.
  void abort(const std::string& cause) noexcept {
    // An abort would let a stream of this rank or of a peer go on with wrong values, which the
    // program might then save.
    if (unawaited_->is_in_use() && !do_transfers_end_soon())
      end_process(cause, "a CUDA stream may wait for a transfer that does not finish");

    std::vector<NcclHandle> handles;
    for (Communicator& communicator : communicators) {
      if (communicator.handle != nullptr) handles.push_back(std::exchange(communicator.handle, {}));
    }
    if (handles.empty() && streams.empty()) return;

    std::promise<void> over;
    const std::jthread timer([&cause, is_over = over.get_future()] {
      begin_helper_thread();
      if (is_over.wait_for(longest_abort) == std::future_status::ready) return;
      end_process(cause, fmt::format("the GPU's transfers did not stop within {} s",
                                     longest_abort.count()));
    });
    const OwnGpu& gpu = OwnGpu::of(Context(*job_));
    release_quietly(gpu, [&] {
      if (!handles.empty()) nccl().abort(handles);
      for (Stream stream : std::exchange(streams, {})) gpu.driver().synchronize(stream);
    });
    over.set_value();
  }

  void end(bool together) {
    if (together && !job_->has_ended_in_failure) {
      Task ending = guarded(*job_, &OwnGpu::of(Context(*job_)), finalize());
      job_->world->wait_until([&] { return ending.poll() == PollResult::done; });
    } else {
      const Progress::Lock lock = job_->progress->lock();
      abort("");
    }
  }

  Task finalize() {
    co_await until([this] { return unawaited_->have_ended(); });
    std::vector<Communicator*> open;
    for (Communicator& communicator : communicators) {
      if (communicator.handle != nullptr) open.push_back(&communicator);
    }
    // Each step may wait for the other members, so all ranks take them in one order.
    std::ranges::sort(open, {}, &Communicator::key);
    for (const Communicator* const communicator : open)
      communicator->issue([communicator] { nccl().finalize(communicator->handle); });
    for (const Communicator* const communicator : open)
      co_await communicator->queued("ncclCommFinalize");
    for (Communicator* const communicator : open)
      communicator->issue(
          [communicator] { nccl().destroy(std::exchange(communicator->handle, {})); });
  }

  Job* job_;
  UnawaitedOperations* unawaited_;
};

}  // namespace

void Communicator::issue(const std::function<void()>& call) const {
  if (issuer == nullptr) return call();
  issuer->run([&] {
    const DeviceGuard current{Context(*job)};
    call();
  });
}

Task start_communicator(const NcclGroup& group, std::vector<int> members, int most_channels,
                        Communicator*& started) {
  NcclId id{};
  const Failure failure = failure_of([&] {
    if (!members.empty() && members.front() == group.rank) id = nccl().make_id();
  });
  std::string ids;
  Task exchange = group.allgather(std::string(id.data(), id.size()), failure, ids);
  co_await std::move(exchange);

  Job& job = *group.job;
  Communicator& communicator = job.attachments.get<NcclResources>(job).communicators.emplace_back();
  communicator.job = &job;
  for (const int member : members) {
    if (member == group.rank) communicator.rank = static_cast<int>(communicator.members.size());
    communicator.members.push_back(group.host_map.job_rank(member));
  }
  if (communicator.rank >= 0) {
    ids.copy(id.data(), id.size(), members.front() * id.size());
    communicator.key = hash_of({id.data(), id.size()});
    if (nccl().keeps_calls_by_thread()) communicator.issuer = new ProxyThread();
    const int size = static_cast<int>(members.size());
    communicator.issue(
        [&] { nccl().start(communicator.handle, id, communicator.rank, size, most_channels); });
    job.tear_down_before_libraries();
    co_await communicator.queued("starting NCCL");
  }
  // This exchange lets a rank without a GPU learn of a failure before it goes on.
  exchange = group.allgather("", {}, ids);
  co_await std::move(exchange);
  started = &communicator;
}

Stream make_watched_stream(const OwnGpu& gpu) {
  Job& job = gpu.dist().job();
  return job.attachments.get<NcclResources>(job).streams.emplace_back(gpu.driver().make_stream());
}

Task guarded(Job& job, const OwnGpu* gpu, Task task) {
  co_await Task::Awaiter([&] {
    try {
      std::optional<DeviceGuard> current;
      if (gpu != nullptr) current.emplace(gpu->dist());
      return task.poll();
    } catch (const GpuError& error) {
      // The other ranks are told before the abort, so they report this error and not a closed
      // connection.
      job.progress->abandon(error.kind(), error.what());
    }
  });
}

}  // namespace distinit::detail::device
