// The state machine of a training step, which LibTorch and Python share. `Driver` runs a rank's
// micro-batches through the framework's `StepModel`, and `StepGradients` collects their gradients.
// It undoes what each micro-batch writes to the model. At the end, the ranks exchange their
// reports, check that they agree, and all take the summed gradients and micro-batch 0's writes.

#include <fmt/format.h>

#include <algorithm>
#include <distinit/detail/step_driver.hpp>
#include <functional>

#include "collective/channel.hpp"
#include "collective/micro_batch.hpp"
#include "step/hardware.hpp"
#include "step/replicas.hpp"
#include "step/report.hpp"
#include "step/running_statistics.hpp"
#include "step/step_gradients.hpp"
#include "step/table.hpp"
#include "step/used_draws.hpp"
#include "step/values.hpp"
#include "step/write_tracker.hpp"
#include "support/fail.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Returns why this step's micro-batches may not make a collective call, or "" if they may.
std::string collective_refusal(const Dealing& dealing, const StepRequest& request) {
  const int micro_batches = dealing.micro_batches();
  const int ranks = dealing.ranks();
  if (dealing.leaves() < micro_batches) {
    return fmt::format(
        "That works only if every rank has exactly one micro-batch, but with max_ranks={} a rank "
        "has several. Leave max_ranks out and start {}, or make the call between steps",
        dealing.leaves(), counted(micro_batches, "rank"));
  }
  if (micro_batches != ranks) {
    return fmt::format(
        "That works only if every rank has exactly one micro-batch, but this job has {} for {}. "
        "Start {}, which may share GPUs with gpu_overflow=share, or make the call between steps",
        counted(ranks, "rank"),
        micro_batches == 1 ? "1 micro-batch" : fmt::format("{} micro-batches", micro_batches),
        counted(micro_batches, "rank"));
  }
  if (request.is_full) return "";
  return fmt::format(
      "That works only if every rank has exactly one micro-batch, but step {} is short, so some "
      "ranks have none. Make the number of batches in an epoch a multiple of {}",
      request.step, micro_batches);
}

/// Moves one field out of each rank's message.
template <class Message>
std::vector<std::string> take_all(std::vector<Message>& messages, std::string Message::* field) {
  std::vector<std::string> all;
  all.reserve(messages.size());
  for (Message& message : messages) all.push_back(std::move(message.*field));
  return all;
}

class Driver final : public StepDriver {
 public:
  Driver(const Group& group, StepModel& model, const StepOptions& options, Label label)
      : group_(group),
        model_(model),
        dealing_(group, options.micro_batches, options.max_ranks),
        table_(/*sums_gradients=*/!options.is_sharded),
        values_(group, model, table_),
        gradients_(group, options, dealing_, model, table_, values_, label),
        writes_(group, dealing_, options.is_sharded, model, table_, values_),
        statistics_(dealing_, model, table_, values_),
        used_draws_(group, options.micro_batches) {
    label_.assign(label);
    check_max_ranks(options);
    leave_micro_batch();
    read_table();
    // Frozen parameters may have gradients from an earlier sum, which an optimizer would apply for
    // ever.
    std::vector<std::size_t> frozen;
    for (std::size_t index = 0; index < table_.size(); ++index) {
      if (table_[index].is_parameter && !table_[index].is_summed) frozen.push_back(index);
    }
    model_.drop_gradients(frozen);
    model_.release_memories();
  }

  void connect() override {
    values_.use_gpu(gradients_.reducer().choose_gpus(gpu_problem()));
    is_connected_ = true;
  }

  [[nodiscard]] LeafRange own_micro_batches() const override {
    return LeafRange(dealing_.own_micro_batches().first, dealing_.own_micro_batches().last);
  }

  std::vector<std::string> begin_step(const StepRequest& request) override {
    leave_step();
    leave_micro_batch();
    // Drop the gradients of both the old table and the new one. An optimizer that still holds a
    // removed parameter would otherwise apply its last gradient for ever.
    model_.drop_gradients(table_.summed());
    if (read_table()) model_.drop_gradients(table_.summed());
    model_.check_settings();
    if (request.draws) used_draws_.require_unused(*request.draws, request.step);

    if (!is_connected_) connect();
    std::vector<StepOpening> openings = prepare_and_open(request);
    if (gradients_.reducer().may_use_gpus() &&
        std::ranges::all_of(openings, &StepOpening::can_use_gpu) != values_.uses_gpu()) {
      connect();
      openings = prepare_and_open(request);
    }
    const auto differing =
        std::ranges::adjacent_find(openings, std::not_equal_to(), &StepOpening::layout_hash);
    gradients_.begin_step(/*are_layouts_equal=*/differing == openings.end());
    if (group_.rank() == 0) report_event(event::step, std::to_string(request.step));
    report_ = {};
    request_ = request;
    return take_all(openings, &StepOpening::announcement);
  }

  void begin_micro_batch(int index) override {
    const StepRequest& request = open_request();
    gradients_.begin_micro_batch(index);
    micro_batch_.emplace(group_, collective_refusal(dealing_, request));
  }

  void end_micro_batch(int index) override {
    micro_batch_.reset();
    static_cast<void>(open_request());
    // The gradients are handed over first, so that their transfer overlaps with the checks for
    // writes.
    gradients_.end_micro_batch(index);
    writes_.end_micro_batch(index);
    statistics_.end_micro_batch(index);
    report_.has_run_micro_batch = true;
  }

  void skip_micro_batch(int index) override {
    gradients_.begin_micro_batch(index);
    gradients_.end_micro_batch(index);
  }

  void end_micro_batches() override {
    const std::int64_t step = open_request().step;
    model_.check_settings();
    const std::optional<TensorTable> now = model_.peek_table();
    failure_ = now ? table_.irreversible_change(*now, step) : "";
    if (failure_.empty()) failure_ = writes_.end_micro_batches(step);
    if (!failure_.empty()) return;
    report_.replica_hash = replica_hash(table_, writes_.hashes());
    report_.written = writes_.written_keys();
    report_.assignments = writes_.assignments();
    statistics_.end_micro_batches(writes_.changed(), report_);
    gradients_.end_micro_batches(report_);
  }

  std::vector<std::string> finish(std::string_view results) override {
    const StepRequest request = open_request();
    const Channel::Claim claim = channel_of(group_).claim("GradientSum");
    report_.results = results;
    std::vector<StepReport> reports = exchange_and_check(request.step);

    gradients_.finish(reports);
    request_.reset();
    apply_changes(reports);
    if (request.draws) used_draws_.note(*request.draws);
    table_.mark_all_as_old();
    model_.release_memories();
    return take_all(reports, &StepReport::results);
  }

  void abandon() override {
    const bool was_open = request_.has_value();
    leave_step();
    // One micro-batch's gradients must not be mistaken for the sum.
    model_.drop_gradients(table_.summed());
    if (was_open) {
      writes_.abandon();
      statistics_.restore();
    }
    model_.release_memories();
  }

 private:
  [[nodiscard]] const StepRequest& open_request() const {
    if (request_) return *request_;
    fail_input("this step is no longer open; run one loop over a GradientSum's leaves at a time");
  }

  void leave_step() {
    micro_batch_.reset();
    request_.reset();
    gradients_.abandon();
  }

  void check_max_ranks(const StepOptions& options) const {
    if (dealing_.leaves() == dealing_.micro_batches()) return;
    if (options.is_sharded) {
      fail_input(
          "a sharded model cannot have max_ranks={}, since each rank would have to keep whole "
          "gradients; leave it out, and the partial sums have only the size of a shard",
          dealing_.leaves());
    }
    if (group_.size() <= dealing_.leaves() || group_.rank() != 0) return;
    log_verbatim(
        LogLevel::warn,
        fmt::format("with max_ranks={}, {} of the {} ranks have nothing to compute; start no "
                    "more ranks than that",
                    dealing_.leaves(), group_.size() - dealing_.leaves(), group_.size()));
  }

  /// Returns whether the table has changed.
  bool read_table() {
    const std::uint64_t generation = table_.generation();
    if (std::optional<TensorTable> table = model_.read_table()) pending_table_ = std::move(table);
    if (pending_table_) table_.update(*pending_table_);
    pending_table_.reset();
    return table_.generation() != generation;
  }

  /// Collective if the ranks have anything to agree on. Prepares the step where the previous one
  /// ran, and returns what all ranks say about theirs.
  std::vector<StepOpening> prepare_and_open(const StepRequest& request) {
    const GradientReducer& reducer = gradients_.reducer();
    const bool can_use_gpu = reducer.may_use_gpus() && gpu_problem().empty() &&
                             device::gpu_fallback_reason(Context(group_.job())).empty();
    // A rank that can no longer use its GPU will make all ranks prepare again.
    if (can_use_gpu || !values_.uses_gpu()) {
      gradients_.prepare();
      writes_.begin_step();
      statistics_.begin_step();
    }
    if (!request.announcement && !reducer.may_use_gpus() && !reducer.overlaps()) return {};
    return exchange_openings(
        group_, call("the start of a step"),
        {can_use_gpu, reducer.layout_hash(), request.announcement.value_or("")});
  }

  [[nodiscard]] Call call(std::string_view arguments, std::string_view failure = {}) const {
    return {.kind = "GradientSum",
            .label = label_.get(),
            .same_site = true,
            .arguments = arguments,
            .failure = failure};
  }

  /// Why this rank cannot sum on its GPU; empty if it can.
  [[nodiscard]] std::string gpu_problem() const {
    if (!table_.given().gpu_problem.empty()) return table_.given().gpu_problem;
    const bool are_on_gpu =
        std::ranges::all_of(table_.entries(), [](const StepTable::Entry& entry) {
          return entry.is_on_gpu || !(entry.is_summed || entry.is_trainable);
        });
    return are_on_gpu ? "" : "its parameters are not all on distinit.torch.device()";
  }

  [[nodiscard]] std::string describe_hardware() const {
    const std::optional<RankHardware> hardware =
        hardware_of(group_, table_.given().threads,
                    std::ranges::any_of(table_.entries(), &StepTable::Entry::is_on_gpu));
    return hardware ? hardware->describe() : "";
  }

  /// Collective. Exchanges the ranks' reports, which carry all checks of the model in one message.
  /// All ranks throw if the step would be wrong.
  std::vector<StepReport> exchange_and_check(std::int64_t step) {
    const std::string hardware = describe_hardware();
    report_.hardware_hash = hash_of(hardware);
    std::string arguments = fmt::format("step {} of a module", step);
    // The sum itself compares only the number of leaves.
    if (dealing_.leaves() < dealing_.micro_batches())
      arguments += fmt::format(", with {} micro-batches", dealing_.micro_batches());
    std::vector<StepReport> reports =
        exchange_reports(group_, call(arguments, failure_), std::move(report_));
    const auto differ_in = [&](std::uint64_t StepReport::* hash) {
      return std::ranges::count(reports, reports.front().*hash, hash) != std::ssize(reports);
    };
    if (differ_in(&StepReport::hardware_hash)) refuse_different_hardware(group_, hardware);
    if (differ_in(&StepReport::replica_hash))
      compare_replicas(group_, table_, writes_.hashes(), step);
    return reports;
  }

  /// Collective. Gives every rank the model that micro-batch 0 left, and the running statistics.
  void apply_changes(std::span<const StepReport> reports) {
    const Group* const gpu_group = gradients_.reducer().gpu_group();
    statistics_.apply(reports, gpu_group);
    std::vector<std::uint64_t> changed;
    for (const StepReport& report : reports)
      changed.insert(changed.end(), report.written.begin(), report.written.end());
    writes_.keep_first_writes(changed);
    if (const std::string& assignments = reports.front().assignments; !assignments.empty()) {
      for (const std::string& name : model_.redo_assignments(assignments))
        changed.push_back(hash_of(name));
      read_table();
    }
    std::ranges::sort(changed);
    changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
    copy_from_rank_zero(group_, gpu_group, table_, values_, changed_hashes_, changed);
  }

  Group group_;
  StepModel& model_;
  Dealing dealing_;
  StoredLabel label_;

  StepTable table_;
  /// The model's latest table, until `table_` has accepted it. The model does not give it twice.
  std::optional<TensorTable> pending_table_;
  bool is_connected_ = false;

  TensorValues values_;
  StepGradients gradients_;
  WriteTracker writes_;
  RunningStatistics statistics_;
  UsedDraws used_draws_;
  /// The hashes of the tensors that micro-batches have changed. Their memory is used again.
  TensorHashes changed_hashes_;

  /// Set while a step is open.
  std::optional<StepRequest> request_;
  std::optional<MicroBatchScope> micro_batch_;
  StepReport report_;
  /// Why this rank's step is wrong, if it is.
  std::string failure_;
};

}  // namespace

std::unique_ptr<StepDriver> make_step_driver(const Group& group, StepModel& model,
                                             const StepOptions& options, Label label) {
  return std::make_unique<Driver>(group, model, options, label);
}

}  // namespace distinit::detail
