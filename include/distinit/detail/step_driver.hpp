#pragma once

#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/sum.hpp>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The state machine of a training step, for LibTorch and Python. Not part of the public API.

namespace distinit::detail {

struct StepOptions {
  int micro_batches = 1;
  /// If set, the sum tree has at most this many leaves, and each leaf accumulates its consecutive
  /// micro-batches in place. Otherwise each micro-batch is a leaf.
  std::optional<int> max_ranks{};
  bool overlap = false;
  bool unused_get_zeros = false;
  /// For a model that is sharded over the group. The micro-batches are then dealt in rounds, as the
  /// leaves of a `ShardedSum` are, and the caller sums the gradients.
  bool is_sharded = false;
};

/// Says which random numbers a step's micro-batches draw.
struct DrawPosition {
  /// Steps draw the same numbers only if both their sequence and their index are equal.
  std::string sequence{};
  std::int64_t index = 0;
};

struct StepRequest {
  std::int64_t step = 0;
  /// Unset if the program has named a random stream, and so may repeat its draws on purpose.
  std::optional<DrawPosition> draws{};
  /// False for a short step, in which some micro-batches have no samples.
  bool is_full = true;
  /// The caller's own bytes for the other ranks, such as a count of tokens. They travel with the
  /// step's first checks. Either all ranks set them or none.
  std::optional<std::string> announcement{};
};

/// Runs steps that compute what DDP would compute on `micro_batches` devices.
///
/// Each micro-batch starts from the model as it was when the step began. At the end, the gradients
/// are the sum over all micro-batches in a fixed tree order, and every rank's model is the one that
/// micro-batch 0 left. Running statistics take in all micro-batches instead. A step that would be
/// wrong throws before any gradient is set.
///
/// A step is `begin_step`, then each of this rank's micro-batches in order, then
/// `end_micro_batches` and `finish`. Besides the sum, a step like the previous one makes at most
/// two exchanges, in `begin_step` and in `finish`, and waits for the GPU once.
///
/// If anything throws, call `abandon`. An error that is not thrown on all ranks must be passed on
/// to the others, which wait in `finish`.
class StepDriver {
 public:
  virtual ~StepDriver() = default;

  /// Collective. Starts NCCL if the sum will run on GPUs. Otherwise the first step does so.
  virtual void connect() = 0;

  /// This rank's micro-batches, unless the model is sharded.
  [[nodiscard]] virtual LeafRange own_micro_batches() const = 0;

  /// Collective. Drops the old gradients. A step that was left unfinished is forgotten. If the
  /// request has an announcement, this returns those of all ranks, in order.
  virtual std::vector<std::string> begin_step(const StepRequest& request) = 0;

  virtual void begin_micro_batch(int index) = 0;
  virtual void end_micro_batch(int index) = 0;
  /// Call this instead of the two above for a micro-batch without samples.
  virtual void skip_micro_batch(int index) = 0;

  /// Checks what the micro-batches have done to the model. This is the step's wait for the GPU.
  virtual void end_micro_batches() = 0;
  /// Collective. `results` are the caller's own bytes, such as losses, which travel with the step's
  /// checks. Returns those of all ranks, in order.
  virtual std::vector<std::string> finish(std::string_view results) = 0;

  /// Drops the step's gradients, and undoes its changes to buffers and frozen parameters. It does
  /// not communicate. All ranks must leave the step, since some of its data may have been sent.
  virtual void abandon() = 0;
};

/// Does not communicate. Throws if a trainable parameter cannot be summed. `model` must outlive the
/// driver.
[[nodiscard]] std::unique_ptr<StepDriver> make_step_driver(const Group& group, StepModel& model,
                                                           const StepOptions& options, Label label);

/// Records that `seed_leaf` has seeded a micro-batch without a named random stream. Refuses if that
/// micro-batch of `step` was just seeded.
void note_seeding(const Group& group, std::int64_t step, int micro_batch);

}  // namespace distinit::detail
