// The public `Audit`: it compares tensors between ranks, and brings their records to the trace.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <distinit/audit.hpp>
#include <distinit/log.hpp>
#include <mutex>
#include <optional>
#include <utility>

#include "audit/divergence.hpp"
#include "audit/handover.hpp"
#include "audit/job_audit.hpp"
#include "audit/record_queue.hpp"
#include "audit/tensor_list.hpp"
#include "audit/trace_header.hpp"
#include "audit/trace_writer.hpp"
#include "collective/job.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit {
namespace detail {
namespace {

/// What the ranks combine in the opening exchange of `replicated`. If they agree, and no trace is
/// written, that exchange is the call's only communication.
struct Digest {
  Fingerprint tensors;
  /// The most bytes of records that wait on any one rank.
  std::uint64_t waiting_bytes = 0;
  bool ranks_differ = false;
  bool has_audit = false;

  [[nodiscard]] std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(this, 1)); }

  static void combine(const std::byte* lower, const std::byte* upper, std::byte* result,
                      std::size_t /*bytes*/) {
    Digest first;
    Digest second;
    std::memcpy(&first, lower, sizeof first);
    std::memcpy(&second, upper, sizeof second);
    first.ranks_differ =
        first.ranks_differ || second.ranks_differ || first.tensors != second.tensors;
    first.waiting_bytes = std::max(first.waiting_bytes, second.waiting_bytes);
    first.has_audit = first.has_audit || second.has_audit;
    std::memcpy(result, &first, sizeof first);
  }
};

}  // namespace

/// The state that all of a job's `Audit` objects share.
///
/// `replicated` compares the ranks' fingerprints in one collective. `record` does not communicate:
/// its records wait on their rank, packed as text, until the next `replicated` or the end of the
/// job brings them to rank 0. Only rank 0 writes the trace.
class JobAudit {
 public:
  explicit JobAudit(const Context& dist)
      : dist_(dist),
        traced_(dist.options().trace.has_value()),
        waiting_(dist.options().trace.value_or("")) {}

  /// Opens the trace at once, so that a run which dies early is not mistaken for the one before it.
  void begin() {
    if (is_child_process()) return;
    const std::scoped_lock lock(mutex_);
    if (std::exchange(has_begun_, true) || has_finished_) return;
    write_on_rank_zero([&] { writer_.emplace(*dist_.options().trace); });
  }

  void replicated(const Group& group, std::int64_t step, std::string_view name,
                  std::span<const TensorView> tensors) {
    refuse_in_child("Audit::replicated");
    Channel& channel = channel_of(group);
    const std::string problem = problem_with(name, tensors);
    // The ranks are about to prove that they hold the same, so one can do the statistics for all.
    const Wanted wanted{.fingerprint = true, .statistics = group.rank() == 0 && wants_statistics()};
    const auto records = problem.empty() ? records_of(step, name, tensors, wanted) : Records{};

    Digest digest{.tensors = fingerprint_of_list(records), .waiting_bytes = waiting_bytes()};
    const std::string at_step = fmt::format("at step {}", step);
    const Call call{
        .kind = "Audit::replicated", .label = name, .arguments = at_step, .failure = problem};
    if (!channel.members().is_world())
      return compare_in_group(channel, call, digest, step, records, tensors);

    const auto collective = channel.enter(call, digest.bytes(), Digest::combine);
    warn_of_non_finite(records);
    if (traced_) collect(channel, digest.waiting_bytes);

    if (digest.ranks_differ) {
      Divergence divergence = locate_divergence(channel, step, records, tensors);
      write_step(step, {}, &divergence);
      channel.fail_together(ErrorKind::divergence, std::move(divergence.message));
    }
    if (!traced_) return;
    write_step(step, records, /*divergence=*/nullptr);
    std::string failure = write_failure_;
    channel.broadcast(failure, /*root=*/0);
    if (failure.empty()) return;
    has_thrown_failure_ = true;
    channel.fail_together(ErrorKind::system, with_own_name(failure));
  }

  void record(std::int64_t step, std::string_view name, int leaf,
              std::span<const TensorView> tensors) {
    // Without a trace nothing would be lost.
    if (traced_) refuse_in_child("Audit::record");
    if (leaf < 0) {
      fail_input("cannot record {} for leaf {}; leaves count from 0", in_quotes(name), leaf);
    }
    if (const std::string problem = problem_with(name, tensors); !problem.empty())
      fail_input("{}", problem);

    Records records =
        records_of(step, name, tensors, {.fingerprint = traced_, .statistics = wants_statistics()});
    warn_of_non_finite(records);
    queue_for_trace(std::move(records), leaf);
  }

  [[nodiscard]] bool has_warned_of_non_finite() const { return has_warned_of_non_finite_; }

  /// Ends the trace. `together` says whether collectives still work. A failed job's trace gets no
  /// `end` line. Throws if writing has failed and no earlier call has thrown that error.
  void finish(bool together) {
    try {
      if (together) finish_together();
    } catch (const SharedError&) {
      if (!dist_.job().progress->has_failed()) throw;
      together = false;
    }
    if (!together) finish_after_failure();
    has_finished_ = true;
    if (!write_failure_.empty() && !has_thrown_failure_)
      fail(ErrorKind::system, "{}", write_failure_);
  }

 private:
  using Records = std::vector<Record>;

  /// A rank sends at least this many bytes of waiting records at a time, if it has that many.
  static constexpr std::size_t least_piece_bytes = std::size_t{16} << 10U;

  [[nodiscard]] bool wants_statistics() const { return traced_ || !has_warned_of_non_finite_; }

  void finish_together() {
    Digest digest;
    {
      const std::scoped_lock lock(mutex_);
      digest = {.tensors = {}, .waiting_bytes = waiting_bytes_, .has_audit = has_begun_};
    }
    Channel& channel = channel_of(dist_);
    const auto collective =
        channel.enter({.kind = "the end of the audit"}, digest.bytes(), Digest::combine);
    if (!digest.has_audit) return;
    begin();
    collect(channel, digest.waiting_bytes);
    write_on_rank_zero([&] { writer_->finish(/*is_whole=*/!dist_.job().has_ended_in_failure); });
  }

  /// Saves the waiting records of every rank that still answers. A rank sends its setting first.
  void finish_after_failure() {
    const Progress::Lock lock = dist_.job().progress->lock();
    Handover& handover = handover_.emplace(*dist_.job().connection);
    if (dist_.rank() != 0) {
      std::string setting = rank_setting(dist_) + '\n';
      handover.send([&] { return std::exchange(setting, "") + take_waiting(least_piece_bytes); });
      return;
    }
    const auto pass_to_writer = [&](int rank, std::string_view packed) {
      begin();
      write_on_rank_zero(
          [&] { writer_->queue_leaf_records(packed, collections_ * dist_.size() + rank); });
    };
    while (waiting_bytes() > 0) pass_to_writer(/*rank=*/0, take_waiting(least_piece_bytes));
    std::vector<std::string> settings(dist_.size());
    settings[0] = rank_setting(dist_);
    const std::vector<int> silent = handover.receive([&](int rank, std::string_view line) {
      if (!settings[rank].empty()) return pass_to_writer(rank, line);
      settings[rank] = trimmed(line);
    });
    if (writer_) {
      if (!has_header_) write_header(settings);
      write_on_rank_zero([&] { writer_->finish(/*is_whole=*/false); });
    }
    if (writer_ && !silent.empty()) {
      log(LogLevel::warn,
          fmt::format("the trace may lack the last records of rank{} {}, which did not answer",
                      silent.size() == 1 ? "" : "s", format_ranges(silent)));
    }
    handover.release();
  }

  /// `replicated` on a group other than the world. The world's rank 0 may not be in the group, so
  /// the records wait as those of `record` do: the group's rank 0's, or every rank's if they
  /// differ.
  void compare_in_group(Channel& channel, const Call& call, Digest digest, std::int64_t step,
                        const Records& records, std::span<const TensorView> tensors) {
    const std::string label_in_group = full_name(channel.members().name, call.label.name());
    {
      const auto collective = channel.enter(call, digest.bytes(), Digest::combine);
      if (digest.ranks_differ) {
        if (traced_)
          queue_for_trace(
              records_of(step, label_in_group, tensors, {.fingerprint = true, .statistics = true}),
              /*leaf=*/channel.rank());
        channel.fail_together(ErrorKind::divergence,
                              locate_divergence(channel, step, records, tensors).message);
      }
    }
    if (channel.rank() != 0) return;
    Records named = records;
    for (Record& record : named) record.name = full_name(channel.members().name, record.name);
    warn_of_non_finite(named);
    queue_for_trace(std::move(named), /*leaf=*/0);
  }

  void queue_for_trace(Records records, int leaf) {
    if (!traced_ || records.empty()) return;
    if (has_finished_) {
      if (has_warned_of_late_record_.exchange(true)) return;
      log(LogLevel::warn, fmt::format("{} of step {} and later records are not in the trace, since "
                                      "the job had ended; record before dist_finalize()",
                                      in_quotes(records.front().name), records.front().step));
      return;
    }
    std::string packed;
    for (Record& record : records) {
      record.leaf = leaf;
      record.rank = dist_.rank();
      packed += packed_record(record);
    }
    const std::scoped_lock lock(mutex_);
    const std::size_t bytes = packed.size();
    waiting_.push({{queued_++}, std::move(packed)});
    waiting_bytes_ += bytes;
  }

  [[nodiscard]] std::uint64_t waiting_bytes() {
    const std::scoped_lock lock(mutex_);
    return waiting_bytes_;
  }

  /// Removes and returns the oldest waiting records, until they fill `bytes`.
  [[nodiscard]] std::string take_waiting(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::string packed;
    while (!waiting_.empty() && packed.size() < bytes) packed += waiting_.pop().text;
    waiting_bytes_ -= packed.size();
    return packed;
  }

  void warn_of_non_finite(const Records& records) {
    for (const Record& record : records) {
      if (record.statistics.non_finite == 0 || has_warned_of_non_finite_.exchange(true)) continue;
      log(LogLevel::warn, "the first " + describe_non_finite(record));
    }
  }

  /// A failure is kept rather than thrown, since the other ranks have yet to hear of it.
  template <class Work>
  void write_on_rank_zero(const Work& work) {
    if (!traced_ || dist_.rank() != 0 || !write_failure_.empty()) return;
    try {
      work();
    } catch (const std::exception& error) {
      write_failure_ = without_own_name(error.what());
    }
  }

  void write_header(std::span<const std::string> settings) {
    has_header_ = true;
    write_on_rank_zero([&] { writer_->add_line(trace_header(dist_, settings)); });
  }

  /// Brings the ranks' waiting records to the writer. The first call also writes the header.
  void collect(Channel& channel, std::uint64_t waiting_bytes) {
    if (!has_header_) write_header(channel.gather(rank_setting(dist_)));
    // In rounds, so that rank 0 never holds much at once.
    constexpr std::size_t bytes_in_round = std::size_t{4} << 20U;
    const std::size_t piece = std::max(bytes_in_round / dist_.size(), least_piece_bytes);
    for (std::uint64_t taken = 0; taken < waiting_bytes; taken += piece) {
      std::int64_t source = collections_ * dist_.size();
      for (const std::string& packed : channel.gather(take_waiting(piece))) {
        write_on_rank_zero([&] { writer_->queue_leaf_records(packed, source++); });
      }
    }
    ++collections_;
  }

  void write_step(std::int64_t step, std::span<const Record> records,
                  const Divergence* divergence) {
    write_on_rank_zero([&] {
      writer_->add_leaf_records_up_to(step);
      for (const Record& record : records) writer_->add_replicated(record);
      if (divergence != nullptr) writer_->add_line(divergence->json());
      writer_->flush();
    });
  }

  const Context dist_;
  const bool traced_;
  bool has_header_ = false;
  std::atomic<bool> has_warned_of_non_finite_ = false;
  std::atomic<bool> has_finished_ = false;
  std::atomic<bool> has_warned_of_late_record_ = false;
  /// How often `collect` has run. The writer orders the records of one leaf by it, and then by
  /// rank.
  std::int64_t collections_ = 0;
  /// Kept alive, because MPI may read its messages until the process ends.
  std::optional<Handover> handover_;

  std::mutex mutex_;
  bool has_begun_ = false;
  RecordQueue waiting_;
  std::int64_t queued_ = 0;
  std::uint64_t waiting_bytes_ = 0;

  // On rank 0 only.
  std::optional<TraceWriter> writer_;
  std::string write_failure_;
  bool has_thrown_failure_ = false;
};

}  // namespace detail

Audit::Audit(const Group& group)
    : shared_(&group.job().attachments.get<detail::JobAudit>(Context(group.job()))), group_(group) {
  shared_->begin();
}

void detail::finish_trace_at_teardown(const Context& dist) {
  if (!dist.options().trace) return;
  dist.job().teardown_steps.emplace_back(
      [dist](bool together) { dist.job().attachments.get<JobAudit>(dist).finish(together); });
}

bool detail::has_warned_of_non_finite(const Context& dist) {
  return dist.job().attachments.get<JobAudit>(dist).has_warned_of_non_finite();
}

void Audit::replicated(std::int64_t step, std::string_view name,
                       std::span<const TensorView> tensors) {
  shared_->replicated(group_, step, name, tensors);
}

void Audit::record(std::int64_t step, std::string_view name, int leaf,
                   std::span<const TensorView> tensors) {
  shared_->record(step, name, leaf, tensors);
}

}  // namespace distinit
