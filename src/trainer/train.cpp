// Data-parallel training that gives the same bits on any number of ranks. It takes three things:
//  1. A step's batch is cut into a fixed number of leaves (micro-batches), which the ranks share.
//  2. Every random draw follows from the master seed, the step, and the leaf or sample.
//  3. Gradients are added in one fixed tree, and losses and counts exactly.

#include "train.hpp"

#include <torch/version.h>

#include <cmath>
#include <distinit/torch.hpp>
#include <map>
#include <optional>
#include <vector>

#include "batch.hpp"
#include "bert.hpp"
#include "checkpoint.hpp"
#include "corpus.hpp"
#include "files.hpp"
#include "optimizer.hpp"
#include "plain_sum.hpp"
#include "progress.hpp"
#include "recipe.hpp"

namespace trainer {
namespace {

constexpr int validation_leaves = 16;

distinit::Error bad_input(const auto&... parts) {
  return {distinit::ErrorKind::input, c10::str(parts...)};
}

/// Lists what affects the bits besides the recipe, which has the seed and the shape of a batch.
distinit::detail::Manifest manifest_of(const distinit::Context& dist, const Settings& settings,
                                       const Bert& model) {
  distinit::detail::Manifest manifest = distinit::detail::manifest_of_job(
      dist, at::get_num_threads(), model.parameters().front().is_cuda());
  manifest["libtorch"] = TORCH_VERSION;
  manifest["--sum"] = settings.plain_sum ? "plain" : "tree";
  return manifest;
}

/// This rank's leaves of one step's batch.
class LocalBatches {
 public:
  /// Collective.
  LocalBatches(const distinit::Context& dist, const Corpus& corpus, Split split,
               const ModelShape& shape, const distinit::Sampler& sampler, int leaves,
               std::int64_t step)
      : samples_(static_cast<double>(sampler.batch_size(step))) {
    const distinit::RandomStream masking(dist, "masking");
    std::vector<double> counts;
    for (const int leaf : distinit::leaves_of(dist, leaves)) {
      const std::vector<std::int64_t> samples = sampler.samples(step, leaf);
      if (samples.empty()) continue;  // An epoch's last batch may be short.
      batches_[leaf] = make_batch(corpus, split, shape, masking, step, samples);
      counts.push_back(static_cast<double>(batches_[leaf].predictions()));
    }
    predictions_ = distinit::exact_sum(dist, counts, "predictions");
  }

  [[nodiscard]] const std::map<int, Batch>& batches() const { return batches_; }

  /// One leaf's part of the batch's mean loss. Leaves hold different numbers of predictions, so
  /// each divides by the count of the whole batch.
  [[nodiscard]] torch::Tensor loss(Bert& model, int leaf) const {
    const Losses sums = model.forward(batches_.at(leaf));
    return sums.masked_words / predictions_ + sums.next_sentence / samples_;
  }

 private:
  std::map<int, Batch> batches_;
  double samples_;
  double predictions_ = 0;
};

/// The state of a training run, and its stages. Every member function is collective.
class Training {
 public:
  Training(const distinit::Context& dist, const Settings& settings, const Corpus& corpus,
           Bert& model)
      : dist_(dist),
        settings_(settings),
        corpus_(corpus),
        model_(model),
        sampler_(dist, {.samples = corpus.training.samples(),
                        .batch_size = settings.batch,
                        .leaves = settings.leaves}),
        gradients_(dist, model, settings.leaves,
                   {.unused = distinit::torch::Unused::zeros, .overlap = true}),
        optimizer_(distinit::torch::parameters_of(model), settings.update_rule,
                   settings.learning_rate),
        state_{.recipe = recipe_of(settings, corpus, dist.master_seed()),
               .manifest = manifest_of(dist, settings, model),
               .vocabulary = corpus.vocabulary_text(),
               .weights = distinit::torch::parameters_of(model),
               .optimizer = optimizer_.state()} {
    if (settings.audit) audit_.emplace(dist);
    require_agreement(dist, state_.recipe);
  }

  /// Starts from the files that the settings name, if any. Returns the steps already done.
  std::int64_t start() {
    std::int64_t done = 0;
    distinit::on_rank_zero(dist_, [&] {
      if (!settings_.init_from.empty()) load_fitting_weights(settings_.init_from, state_);
      if (!settings_.resume.empty()) {
        done = load_checkpoint(settings_.resume, state_);
        require_same_manifest(dist_, settings_.resume, state_);
      }
      if (done > settings_.steps) {
        throw bad_input("the checkpoint '", settings_.resume, "' is at step ", done,
                        ", past --steps ", settings_.steps, "; raise --steps");
      }
      if (!settings_.checkpoint.empty()) require_writable(settings_.checkpoint);
    });
    distinit::broadcast(dist_, std::span(&done, 1));
    distinit::torch::broadcast(dist_, state_.tensors());
    if (audit_) distinit::torch::audit_module(*audit_, done, model_);
    return done;
  }

  /// Takes step number `step`, counted from 1, and returns its loss.
  double take_step(std::int64_t step, ProgressPrinter& progress) {
    progress.begin_step();
    const LocalBatches local(dist_, corpus_, corpus_.training, settings_.shape, sampler_,
                             settings_.leaves, step - 1);
    std::vector<double> losses;
    const auto backward = [&](int leaf) {
      if (!local.batches().contains(leaf)) return;
      const torch::Tensor loss = local.loss(model_, leaf);
      loss.backward();
      losses.push_back(loss.item<double>());
      if (!audit_) return;
      audit_->record(step, "inputs", leaf, local.batches().at(leaf).views());
      distinit::torch::audit_leaf(*audit_, step, "loss", leaf, loss);
    };

    model_.train();
    if (settings_.plain_sum) {
      compute_plain_sum(dist_, state_.weights, settings_.leaves, step, backward);
    } else {
      // Naming the random stream allows a second run in this process to repeat the draws.
      gradients_.compute(step, /*stream=*/"", backward);
    }
    const double norm = optimizer_.update(step);
    if (audit_ && (is_due(step, settings_.audit_every) || step == settings_.steps))
      distinit::torch::audit_module(*audit_, step, model_);

    const double loss = distinit::exact_sum(dist_, losses, "training loss");
    if (!std::isfinite(loss + norm)) {
      distinit::on_rank_zero(dist_, [&] {
        throw bad_input("step ", step, " has the loss ", loss, " and the gradient norm ", norm,
                        "; lower --learning-rate");
      });
    }
    progress.end_step(step, loss, norm);
    return loss;
  }

  /// The loss on the held-out text, as one batch that is always masked alike.
  double validate() {
    const std::int64_t samples = corpus_.validation.samples();
    const distinit::Sampler sampler(
        dist_,
        {.samples = samples, .batch_size = samples, .leaves = validation_leaves, .shuffle = false});
    const LocalBatches local(dist_, corpus_, corpus_.validation, settings_.shape, sampler,
                             validation_leaves, /*step=*/0);
    const torch::NoGradGuard no_gradients;
    model_.eval();
    std::vector<double> losses;
    for (const auto& [leaf, batch] : local.batches()) {
      losses.push_back(local.loss(model_, leaf).item<double>());
    }
    return distinit::exact_sum(dist_, losses, "validation loss");
  }

  /// If rank 0 cannot write, every rank throws.
  void save(std::int64_t step) {
    distinit::on_rank_zero(dist_, [&] { save_checkpoint(settings_.checkpoint, state_, step); });
  }

 private:
  const distinit::Context& dist_;
  const Settings& settings_;
  const Corpus& corpus_;
  Bert& model_;
  distinit::Sampler sampler_;
  distinit::torch::GradientSum gradients_;
  Optimizer optimizer_;
  std::optional<distinit::Audit> audit_;
  RunState state_;
};

}  // namespace

Result train(const distinit::Context& dist, const Settings& settings) {
  const torch::Device device = distinit::torch::init(dist);

  Corpus corpus;
  distinit::on_every_rank(dist, [&] { corpus = read_corpus(settings.data, settings.shape); });

  Bert model(settings.shape, settings.dropout, distinit::RandomStream(dist, "weights"));
  model.to(device);
  Training training(dist, settings, corpus, model);
  const std::int64_t done = training.start();

  ProgressPrinter progress(settings, dist.rank());
  progress.print_header(corpus, dist.size(), device.str(), done);
  Result result;
  for (std::int64_t step = done + 1; step <= settings.steps; ++step) {
    result.training_loss = training.take_step(step, progress);
    if (step == settings.steps) break;
    if (dist.options().stop_signals && distinit::should_stop(dist)) {
      if (!settings.checkpoint.empty()) training.save(step);
      result.stopped_after = step;
      return result;
    }
    if (is_due(step, settings.checkpoint_every)) training.save(step);
    if (is_due(step, settings.validate_every)) progress.validated(step, training.validate());
  }
  progress.print_summary();

  if (!settings.checkpoint.empty()) training.save(settings.steps);
  result.validation_loss = training.validate();
  result.weights = distinit::torch::fingerprint(distinit::torch::parameters_of(model));
  return result;
}

}  // namespace trainer
