// distinit-train trains a BERT to the same bits on any number of ranks. This file starts the job
// and prints the result. The training loop is in train.cpp.

#include <fmt/format.h>
#include <malloc.h>

#include <cstdio>
#include <distinit/distinit.hpp>

#include "recipe.hpp"
#include "refuse.hpp"
#include "runtime/stop_signals.hpp"
#include "settings.hpp"
#include "train.hpp"

namespace {

/// Keeps malloc from returning freed memory to the system. Each micro-batch allocates and frees a
/// whole gradient, whose pages would be faulted in again. The largest tensors still use mmap, since
/// they would fragment the heap.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, -1);
}

void print_result(const trainer::Result& result, const trainer::Settings& settings) {
  if (result.stopped_after) {
    fmt::print("stopped after step {} of {}{}\n", *result.stopped_after, settings.steps,
               settings.checkpoint.empty() ? "" : "; go on with --resume " + settings.checkpoint);
  } else {
    if (result.training_loss) fmt::print("training loss {:.6f}\n", *result.training_loss);
    fmt::print("validation loss {:.6f}\n", result.validation_loss);
    fmt::print("weights {}\n", result.weights.hex());
  }
  if (std::fflush(stdout) != 0) {
    throw distinit::Error(distinit::ErrorKind::system, "cannot write the result to stdout");
  }
}

}  // namespace

int main(int argc, char** argv) {
  keep_freed_memory();
  try {
    const distinit::Flags flags(argc, argv);
    const trainer::CommandLine line = trainer::read_command_line(argc, argv);
    if (line.help_text) {
      fmt::print("{}", *line.help_text);
      return 0;
    }

    // The checkpoint's seed is the default. Rank 0's seed applies to all ranks, so only its host
    // needs the file.
    distinit::Options defaults{.seed = trainer::seed_of_checkpoint(line.settings.resume),
                               .deterministic = true};
    if (!line.settings.checkpoint.empty()) defaults.stop_signals = "TERM,USR1";
    const distinit::Context& dist = distinit::dist_init(flags, defaults);
    distinit::on_every_rank(dist, [&] {
      if (line.usage_error) trainer::refuse("{}", *line.usage_error);
    });

    const trainer::Result result = trainer::train(dist, line.settings);
    distinit::on_rank_zero(dist, [&] { print_result(result, line.settings); });
    if (!result.stopped_after) return 0;
    return line.settings.checkpoint.empty() ? 1 : distinit::detail::unfinished_status;
  } catch (const std::exception& error) {
    return distinit::report_failure(error);
  }
}
