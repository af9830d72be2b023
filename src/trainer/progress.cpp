// Prints the progress of distinit-train on stderr, on rank 0 only.

#include "progress.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace trainer {
namespace {

constexpr std::size_t max_timed_steps = 1000;

}  // namespace

void ProgressPrinter::print_header(const Corpus& corpus, int ranks, const std::string& device,
                                   std::int64_t steps_done) const {
  if (!is_rank_zero_) return;
  fmt::print(stderr, "data: {} tokens, a vocabulary of {}, {} training and {} validation samples\n",
             corpus.tokens.size(), corpus.vocabulary.size(), corpus.training.samples(),
             corpus.validation.samples());
  fmt::print(stderr, "model {}, batch {}, leaves {}, ranks {}, rank 0 on {}\n", settings_->model,
             settings_->batch, settings_->leaves, ranks, device);
  if (ranks > settings_->leaves) {
    fmt::print(stderr, "only {} ranks get a leaf; raise --leaves to use all\n", settings_->leaves);
  }
  if (steps_done > 0) fmt::print(stderr, "resuming after step {}\n", steps_done);
}

void ProgressPrinter::end_step(std::int64_t step, double loss, double gradient_norm) {
  if (!is_rank_zero_) return;
  milliseconds_.push_back(std::chrono::duration<double, std::milli>(Clock::now() - began_).count());
  if (milliseconds_.size() > max_timed_steps) milliseconds_.pop_front();
  unreported_loss_ += loss;
  ++unreported_steps_;
  if (!is_due(step, settings_->report_every) && step != settings_->steps) return;

  fmt::print(stderr, "step {}/{}  loss {:.4f}  gradient norm {:.3f}  {:.1f} ms\n", step,
             settings_->steps, unreported_loss_ / unreported_steps_, gradient_norm,
             milliseconds_.back());
  unreported_loss_ = 0;
  unreported_steps_ = 0;
}

void ProgressPrinter::validated(std::int64_t step, double loss) const {
  if (is_rank_zero_)
    fmt::print(stderr, "step {}/{}  validation loss {:.4f}\n", step, settings_->steps, loss);
}

void ProgressPrinter::print_summary() const {
  if (milliseconds_.empty()) return;
  std::vector<double> sorted(milliseconds_.begin(), milliseconds_.end());
  std::ranges::sort(sorted);
  fmt::print(stderr, "median step {:.1f} ms\n", sorted[sorted.size() / 2]);
}

}  // namespace trainer
