// The state machine of a training step, which LibTorch and Python share. `Driver` runs a rank's
// micro-batches through the framework's `StepModel`, and hands their gradients to the reducer. It
// undoes what each micro-batch writes to the model. At the end, the ranks exchange their reports,
// check that they agree, and all take the summed gradients and micro-batch 0's writes.
// The gradients of a sharded model are summed by the caller, so the reducer gets none of them.

#include <fmt/format.h>

#include <algorithm>
#include <distinit/detail/step_driver.hpp>

#include "collective/channel.hpp"
#include "collective/micro_batch.hpp"
#include "gradients/gradient_reducer.hpp"
#include "step/hardware.hpp"
#include "step/replicas.hpp"
#include "step/report.hpp"
#include "step/running_statistics.hpp"
#include "step/table.hpp"
#include "step/used_draws.hpp"
#include "step/values.hpp"
#include "step/write_tracker.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Returns why this step's micro-batches may not make a collective call, or "" if they may.
std::string collective_refusal(int micro_batches, int ranks, const StepRequest& request) {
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

class Driver final : public StepDriver {
 public:
  Driver(const Group& group, StepModel& model, const StepOptions& options, Label label)
      : group_(group),
        model_(model),
        options_(options),
        table_(/*sums_gradients=*/!options.is_sharded),
        reducer_(std::make_shared<GradientReducer>(group, options.micro_batches, options.overlap,
                                                   label)),
        values_(group, model, table_),
        writes_(group, options, model, table_, values_),
        statistics_(model, table_, values_),
        used_draws_(group, options.micro_batches) {
    label_.assign(label);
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

  void connect() override { values_.use_gpu(reducer_->choose_gpus(gpu_problem())); }

  void begin_step(const StepRequest& request) override {
    leave_step();
    leave_micro_batch();
    // Drop the gradients of both the old table and the new one. An optimizer that still holds a
    // removed parameter would otherwise apply its last gradient for ever.
    model_.drop_gradients(table_.summed());
    read_table();
    model_.drop_gradients(table_.summed());
    model_.check_settings();
    if (request.draws) used_draws_.require_unused(*request.draws, request.step);

    connect();
    writes_.begin_step();
    statistics_.begin_step();
    if (!options_.is_sharded) {
      reducer_->prepare(table_.gradient_forms(), [this](std::size_t bytes) {
        return model_.allocate(bytes, /*for_sum=*/true);
      });
      reducer_->begin(model_.cuda_stream());
    }
    is_used_.assign(table_.summed().size(), false);
    has_run_micro_batch_ = false;
    request_ = request;
  }

  void begin_micro_batch(int index) override {
    const StepRequest& request = open_request();
    // This frees the previous micro-batch's gradients, before the next backward pass makes its own.
    model_.drop_gradients({});
    if (!options_.is_sharded && reducer_->begin_leaf(index)) {
      model_.hook_gradients(
          table_.summed(),
          [reducer = reducer_](std::size_t position, const void* values, void* stream) {
            reducer->offer(position, values, stream);
          });
    }
    micro_batch_.emplace(group_,
                         collective_refusal(options_.micro_batches, group_.size(), request));
  }

  void end_micro_batch(int index) override {
    micro_batch_.reset();
    static_cast<void>(open_request());
    // The gradients are handed over first, so that their transfer overlaps with the checks for
    // writes.
    if (!options_.is_sharded) hand_over_gradients(index);
    statistics_.end_micro_batch(index, writes_.end_micro_batch(index));
    has_run_micro_batch_ = true;
  }

  void skip_micro_batch(int index) override {
    static_cast<void>(reducer_->begin_leaf(index));
    reducer_->end_leaf(index, std::vector<const void*>(table_.summed().size()),
                       model_.cuda_stream());
  }

  std::vector<std::string> finish(std::string_view results) override {
    const StepRequest request = open_request();
    const Channel::Claim claim = channel_of(group_).claim("GradientSum");
    std::vector<StepReport> reports = exchange_and_check(request.step, results);

    if (!options_.is_sharded) set_gradients(reports);
    request_.reset();
    apply_changes(reports);
    if (request.draws) used_draws_.note(*request.draws);
    table_.mark_all_as_old();
    model_.release_memories();

    std::vector<std::string> all_results(reports.size());
    std::ranges::transform(reports, all_results.begin(),
                           [](StepReport& report) { return std::move(report.results); });
    return all_results;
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
    reducer_->abandon();
  }

  void hand_over_gradients(int index) {
    const std::vector<std::optional<const void*>> taken = model_.take_gradients(table_.summed());
    std::vector<const void*> gradients(taken.size());
    for (std::size_t position = 0; position < taken.size(); ++position) {
      gradients[position] = taken[position].value_or(nullptr);
      if (taken[position]) is_used_[position] = true;
    }
    reducer_->end_leaf(index, gradients, model_.cuda_stream());
  }

  void read_table() {
    TensorTable table = model_.read_table();
    threads_ = table.threads;
    framework_gpu_problem_ = std::move(table.gpu_problem);
    table_.update(std::move(table));
  }

  /// Why this rank cannot sum on its GPU; empty if it can.
  [[nodiscard]] std::string gpu_problem() const {
    if (!framework_gpu_problem_.empty()) return framework_gpu_problem_;
    const bool are_on_gpu =
        std::ranges::all_of(table_.entries(), [](const StepTable::Entry& entry) {
          return entry.is_on_gpu || !(entry.is_summed || entry.is_trainable);
        });
    return are_on_gpu ? "" : "its parameters are not all on distinit.torch.device()";
  }

  [[nodiscard]] std::string describe_hardware() const {
    const std::optional<RankHardware> hardware = hardware_of(
        group_, threads_, std::ranges::any_of(table_.entries(), &StepTable::Entry::is_on_gpu));
    return hardware ? hardware->describe() : "";
  }

  /// Collective. Exchanges the ranks' reports, which carry all checks of the model in one message.
  /// All ranks throw if the step would be wrong.
  std::vector<StepReport> exchange_and_check(std::int64_t step, std::string_view results) {
    model_.check_settings();
    std::string failure = table_.irreversible_change(model_.peek_table(), step);
    if (failure.empty()) failure = writes_.end_micro_batches(step);
    const std::string hardware = describe_hardware();
    StepReport own{.replica_hash = replica_hash(table_, writes_.hashes()),
                   .hardware_hash = hash_of(hardware),
                   .has_run_micro_batch = has_run_micro_batch_,
                   .written = writes_.written_keys(),
                   .assignments = writes_.assignments(),
                   .running_statistics = statistics_.records(),
                   .results = std::string(results)};
    for (std::uint32_t position = 0; has_run_micro_batch_ && position < is_used_.size();
         ++position) {
      if (!is_used_[position]) own.unused.push_back(position);
    }

    const std::string arguments = fmt::format("step {} of a module", step);
    std::vector<StepReport> reports = exchange_reports(group_,
                                                       {.kind = "GradientSum",
                                                        .label = label_.get(),
                                                        .same_site = true,
                                                        .arguments = arguments,
                                                        .failure = failure},
                                                       own);
    const auto differ_in = [&](std::uint64_t StepReport::* hash) {
      return std::ranges::count(reports, own.*hash, hash) != std::ssize(reports);
    };
    if (differ_in(&StepReport::hardware_hash)) refuse_different_hardware(group_, hardware);
    if (differ_in(&StepReport::replica_hash))
      compare_replicas(group_, table_, writes_.hashes(), step);
    return reports;
  }

  /// Collective. Finishes the sum. A parameter that no rank has used gets no gradient, or zeros.
  void set_gradients(std::span<const StepReport> reports) {
    const TensorIndices summed = table_.summed();
    std::vector users(summed.size(),
                      std::ranges::count(reports, true, &StepReport::has_run_micro_batch));
    for (const StepReport& report : reports) {
      for (const std::uint32_t position : report.unused) --users[position];
    }
    std::vector<std::shared_ptr<void>> all_totals = reducer_->finish();
    std::vector<std::size_t> parameters;
    std::vector<std::shared_ptr<void>> totals;
    for (std::size_t position = 0; position < summed.size(); ++position) {
      const bool gets_zeros = options_.unused_get_zeros && table_[summed[position]].is_trainable;
      if (users[position] == 0 && !gets_zeros) continue;
      parameters.push_back(summed[position]);
      totals.push_back(std::move(all_totals[position]));
    }
    model_.set_gradients(parameters, totals);
  }

  /// Collective. Gives every rank the model that micro-batch 0 left, and the running statistics.
  void apply_changes(std::span<const StepReport> reports) {
    std::string records;
    std::vector<std::uint64_t> changed;
    for (const StepReport& report : reports) {
      records += report.running_statistics;
      changed.insert(changed.end(), report.written.begin(), report.written.end());
    }
    statistics_.apply(records);
    writes_.keep_first_writes(changed);
    if (const std::string& assignments = reports.front().assignments; !assignments.empty()) {
      for (const std::string& name : model_.redo_assignments(assignments))
        changed.push_back(hash_of(name));
      read_table();
    }
    std::ranges::sort(changed);
    changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
    copy_from_rank_zero(group_, table_, values_, changed);
  }

  Group group_;
  StepModel& model_;
  StepOptions options_;
  StoredLabel label_;

  StepTable table_;
  int threads_ = 1;
  std::string framework_gpu_problem_;

  /// Autograd's hooks share the reducer, since a loop that was never closed may leave them
  /// installed.
  std::shared_ptr<GradientReducer> reducer_;
  TensorValues values_;
  WriteTracker writes_;
  RunningStatistics statistics_;
  UsedDraws used_draws_;

  /// Set while a step is open.
  std::optional<StepRequest> request_;
  std::optional<MicroBatchScope> micro_batch_;
  /// Whether one of this rank's micro-batches has given each summed parameter a gradient.
  std::vector<bool> is_used_;
  bool has_run_micro_batch_ = false;
};

}  // namespace

std::unique_ptr<StepDriver> make_step_driver(const Group& group, StepModel& model,
                                             const StepOptions& options, Label label) {
  return std::make_unique<Driver>(group, model, options, label);
}

}  // namespace distinit::detail
