// The background thread that reports where a stuck job is, and which rank slows a job down.

#include "watch/diagnostics_thread.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <thread>

#include "support/helper_thread.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"
#include "watch/capture.hpp"
#include "watch/stacks.hpp"
#include "watch/stragglers.hpp"
#include "watch/survey.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto idle_pause = 100ms;
constexpr auto busy_pause = 2ms;
/// A thread that waits in distinit polls at least once in this time.
constexpr auto time_to_poll = 100ms;
/// The bounds of the periods over which the ranks' waiting times are compared.
constexpr Clock::duration shortest_straggler_period = 10s;
constexpr Clock::duration longest_straggler_period = 5min;
/// Rank 1 looks for an idle job too, in case rank 0 is stopped.
constexpr int ranks_that_ask = 2;
constexpr auto delay_of_rank_one = 5s;

std::atomic<std::string (*)()> python_frame_reader = nullptr;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
std::optional<T> value_in(const std::optional<std::string>& bytes) {
  if (!bytes || bytes->size() != sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes->data(), sizeof value);
  return value;
}

/// A background thread on each rank that diagnoses stuck and slow jobs. It answers other ranks'
/// questions, and gathers all ranks' stacks when a long wait on this rank requests them. On the
/// first ranks it also looks for an idle job and for stragglers. It never waits for the job's lock,
/// which a stuck thread may hold.
class DiagnosticsThread final : public StackSource {
 public:
  explicit DiagnosticsThread(Job& job)
      : progress_(*job.progress),
        host_map_(job.connection->host_map()),
        rank_(job.connection->world().rank),
        survey_(*job.connection, [this](Question question) { return answer(question); }) {
    job.teardown_steps.emplace_back([this](bool /*together*/) { stop(); });
    progress_.set_stack_source(this);
    thread_ = std::thread(&DiagnosticsThread::run, this);
  }

  void request() override {
    const std::scoped_lock lock(mutex_);
    ++requests_;
    woken_.notify_one();
  }

  bool is_ready() override {
    const std::scoped_lock lock(mutex_);
    return requests_served_ == requests_;
  }

  std::string describe(std::span<const int> late) override {
    const std::scoped_lock lock(mutex_);
    return requests_served_ == requests_ ? describe_job(gathered_stacks_, late, host_map_) : "";
  }

 private:
  void run() {
    begin_helper_thread();
    for (bool is_busy = false; pause(is_busy ? busy_pause : idle_pause);) {
      is_busy = survey_.serve();
      serve_stack_request();
      timeout_ = std::chrono::duration_cast<Clock::duration>(progress_.timeout());
      if (rank_ < ranks_that_ask && timeout_ > 0s) look_for_idle_job();
      if (rank_ == 0 && host_map_.size() > 1) look_for_stragglers();
    }
  }

  void stop() {
    progress_.set_stack_source(nullptr);
    {
      const std::scoped_lock lock(mutex_);
      is_stopping_ = true;
    }
    woken_.notify_one();
    thread_.join();
    if (!progress_.has_failed()) survey_.drain();
  }

  /// Sleeps, and notes whether the program has been active in distinit. Returns false if the thread
  /// should end.
  bool pause(Clock::duration time) {
    std::unique_lock lock(mutex_);
    if (!is_stopping_) woken_.wait_for(lock, time);
    now_ = clock_.now();
    const std::uint64_t polls = progress_.activity().polls();
    if (std::exchange(polls_seen_, polls) != polls) active_at_ = now_;
    return !is_stopping_ && !progress_.has_failed();
  }

  Survey::Answers ask(Question question) {
    // MPICH crashes on a first message to a rank that has ended.
    progress_.look_for_fault();
    if (progress_.has_failed()) return Survey::Answers(host_map_.size());
    return survey_.ask(question, [this] { return pause(busy_pause); });
  }

  std::string answer(Question question) {
    if (question == Question::waits) return bytes_of(progress_.activity().take_waits());
    if (question == Question::idle_time) return bytes_of(now_ - active_at_);
    stacks_shown_at_ = now_;
    return fmt::format("{}{}{}", fmt::join(progress_.activity().last_calls(), "\n"), '\0',
                       fmt::join(own_stacks(), "\n"));
  }

  [[nodiscard]] std::vector<std::string> own_stacks() const {
    const Activity& activity = progress_.activity();
    const Clock::time_point deadline = Clock::now() + Survey::longest_time - 2s;
    const ThreadId caller = activity.caller();
    const bool has_other_caller =
        caller.in_kernel != 0 && caller.in_kernel != first_thread_.in_kernel;
    // Capture before reading Python's frames. The reader takes the GIL, and the threads would then
    // be found waiting for it.
    const Capture first_capture = capture_thread(first_thread_.in_kernel);
    const Capture callers_capture = has_other_caller ? capture_thread(caller.in_kernel) : Capture{};
    const auto read_python_frames = python_frame_reader.load();
    const std::string python = read_python_frames != nullptr ? read_python_frames() : "";
    const auto stack_of = [&](ThreadId thread, const Capture& capture) {
      const std::uint64_t polls = activity.polls();
      for (const auto end = Clock::now() + time_to_poll;
           activity.polls() == polls && Clock::now() < end;)
        std::this_thread::sleep_for(busy_pause);
      const bool is_waiting = activity.polls() != polls;
      const bool is_captured = capture.problem.empty();
      const auto python_frames = python_frames_of(thread.handle, python);
      std::vector<std::string> lines =
          describe_stack(is_captured ? frames_of(capture, deadline) : std::vector<Frame>{},
                         python_frames, is_waiting);
      if (python_frames.empty() && python.ends_with("\n...\n"))
        lines.emplace_back("its Python frames are missing, since Python lists only 100 threads");
      if (!is_captured) lines.push_back(capture.problem);
      return lines;
    };
    std::vector<std::string> lines = stack_of(first_thread_, first_capture);
    if (has_other_caller) {
      lines.emplace_back("and the thread that made its last call:");
      for (const std::string& line : stack_of(caller, callers_capture))
        lines.push_back("  " + line);
    }
    return lines;
  }

  std::vector<std::optional<RankStack>> gather_stacks() {
    std::vector<std::optional<RankStack>> ranks;
    for (const std::optional<std::string>& answer : ask(Question::stacks)) {
      const std::size_t end = answer ? answer->find('\0') : std::string::npos;
      ranks.emplace_back();
      if (end != std::string::npos)
        ranks.back() = {answer->substr(end + 1), answer->substr(0, end)};
    }
    return ranks;
  }

  void serve_stack_request() {
    std::unique_lock lock(mutex_);
    const std::uint64_t requests = requests_;
    if (requests == requests_served_) return;
    lock.unlock();
    auto ranks = gather_stacks();
    lock.lock();
    gathered_stacks_ = std::move(ranks);
    requests_served_ = requests;
  }

  /// Warns, with all ranks' stacks, if no rank has been in a collective for `collective_timeout`.
  void look_for_idle_job() {
    const Clock::time_point since = std::max(active_at_, others_active_at_);
    if (now_ - since < timeout_ + rank_ * delay_of_rank_one) return;
    Clock::duration idle = now_ - active_at_;
    const Clock::time_point asked_at = now_;
    for (const std::optional<std::string>& answer : ask(Question::idle_time))
      idle = std::min(idle, value_in<Clock::duration>(answer).value_or(idle));
    others_active_at_ = asked_at - idle;
    if (idle < timeout_) return;

    // If stacks were gathered since, some rank has already warned of this stall.
    const bool is_known = stacks_shown_at_ > others_active_at_ + timeout_ / 2;
    others_active_at_ = now_;
    if (is_known) return;
    const auto ranks = gather_stacks();
    if (!pause(0s)) return;
    warn_on_stderr(
        fmt::format("no rank has entered a collective for {:.0f} s. The job goes on, since "
                    "it may be healthy; if so, raise collective_timeout{}",
                    Seconds(idle).count(), describe_job(ranks, {}, host_map_)));
  }

  void look_for_stragglers() {
    if (now_ < next_period_at_) return;
    next_period_at_ = now_ + std::clamp((now_ - started_at_) / 2, shortest_straggler_period,
                                        longest_straggler_period);
    std::vector<Waits> by_rank;
    for (const std::optional<std::string>& answer : ask(Question::waits)) {
      const std::optional<Waits> waits = value_in<Waits>(answer);
      if (!waits) return;
      by_rank.push_back(*waits);
    }
    if (const auto warning = stragglers_.add_period(by_rank, host_map_)) warn_on_stderr(*warning);
  }

  Progress& progress_;
  const HostMap& host_map_;
  const int rank_;
  Clock::duration timeout_{};
  /// The thread that called dist_init().
  const ThreadId first_thread_{gettid(), pthread_self()};

  // Only the diagnostics thread uses these.
  Survey survey_;
  StragglerDetector stragglers_;
  const Clock::time_point started_at_ = Clock::now();
  RunningClock clock_{started_at_};
  Clock::time_point now_ = started_at_;
  std::uint64_t polls_seen_ = 0;
  Clock::time_point active_at_ = started_at_;
  Clock::time_point others_active_at_;
  Clock::time_point stacks_shown_at_;
  Clock::time_point next_period_at_ = started_at_ + shortest_straggler_period;

  // The mutex guards the members below it.
  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_stopping_ = false;
  std::uint64_t requests_ = 0;
  std::uint64_t requests_served_ = 0;
  std::vector<std::optional<RankStack>> gathered_stacks_;

  std::thread thread_;
};

}  // namespace

void set_python_frame_reader(std::string (*reader)()) { python_frame_reader = reader; }

void start_diagnostics_thread(Job& job) {
  // A single process without a launcher is often a notebook, which is idle most of the time.
  const bool is_alone = job.facts.job_size == 1 && job.facts.launcher.name.empty();
  if (allows_concurrent_calls() && !is_alone) job.attachments.get<DiagnosticsThread>(job);
}

}  // namespace distinit::detail
