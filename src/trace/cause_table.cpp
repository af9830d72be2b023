// Every cause that `check` and `diff` can report. The code that compares runs names the symptom
// that it observed, and this table gives the cause's kind and text.

#include "trace/cause_table.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace distinit::cli {
namespace {

struct CauseEntry {
  std::string_view symptom;
  std::string_view kind;
  std::string_view text;
};

constexpr auto cause_table = std::to_array<CauseEntry>({
    // The headers of two traces differ (causes.cpp).
    {"seed", "seed",
     "The master seed is {}, not {}. Without a seed every run draws its own and none repeats: pass "
     "--seed, or set DISTINIT_SEED."},
    {"threads", "threads",
     "The thread count differs: {}. Maths libraries split their sums across threads: set "
     "`deterministic`, or give all runs one `intra_op_threads`."},
    {"hardware", "hardware",
     "The hardware differs: {}. Results are bitwise reproducible only on one kind of GPU, and on "
     "one kind of CPU unless `portable` is set."},
    {"libraries", "libraries",
     "The software differs: {}. Results are bitwise reproducible only with one build."},
    {"variables", "variables", "Variables differ: {}. Use the same values in all runs."},
    {"options", "options", "Options differ: {}. Use the same values in all runs."},
    {"other_cpu", "hardware",
     "Maths libraries choose their kernels by the kind of CPU. Set `portable`: in dist_init() or "
     "init(), with distinit exec --portable, or with distinit check --portable."},
    {"other_cpu_despite_portable", "hardware",
     "Code that `portable` does not cover, and that differs between these CPUs: another library, "
     "torch.compile, long double, or kernels of your own that ask the CPU."},

    // The records of two audits differ (causes.cpp).
    {"starts_late", "starts_late",
     "One run starts at a later step, as a resumed one does. Compare the steps that both have "
     "taken, with distinit diff --from-step."},
    {"fewer_records", "stops_early",
     "One run has fewer steps: it ended early, or it counts its steps from the clock or from a "
     "rank's share of the data."},
    {"other_replicated_calls", "calls",
     "The runs make different audit calls. Both must audit the same tensors in the same order."},
    {"other_record_calls", "calls",
     "The runs make different audit calls. Record each leaf on the one rank that computes it, "
     "under its global number and not the rank's."},
    {"drift_on_same_layout", "race",
     "Arithmetic in an order that changes from run to run: atomic additions, racing threads or an "
     "autotuned kernel. Set `deterministic`."},
    {"gross_on_same_layout", "unseeded",
     "An input that the seed does not fix: a generator seeded from the clock or the system, "
     "uninitialised memory, or the order of files or of a hash table."},
    {"drift_between_layouts", "sum_order",
     "A sum whose order depends on the layout, such as MPI_Allreduce or a running total on each "
     "rank. Add a fixed number of leaves with TreeSum."},
    {"gross_between_layouts", "rank_dependent",
     "The data order, a random draw or a divisor depends on the rank or on the number of ranks. "
     "Derive them from the master seed, the step and the leaf. A common case is a loop that draws "
     "the next batch inside a micro-batch, as nanoGPT does; draw each batch in the micro-batch "
     "that uses it."},

    // Only a file of --output differs (cli/check/judge.cpp).
    {"output_on_same_layout", "unseeded",
     "The program has no seed or takes one from the clock, or the file holds a time."},
    {"output_between_layouts", "rank_dependent",
     "A sum, a draw or the thread count depends on the layout, or the file mentions it. Audit more "
     "of the program to find the step and the tensor."},

    // The optimizer steps of a PyTorch script differ (step_comparison.cpp and step_gaps.cpp).
    {"fewer_steps", "stops_early",
     "Only one of the runs has a step {}, and they agree until then. Look at what ends the "
     "training: a time limit, a random draw, or a count of batches."},
    {"fewer_steps_between_layouts", "other_samples",
     "Only one of the runs has a step {}. Divide one global batch among the ranks."},
    {"rounding", "sum_order",
     "Rounding: the order of the additions follows the number of ranks. Accept it with "
     "--tolerance, or fix the order with distinit.torch.GradientSum."},
    {"unsummed_gradient", "unsummed_gradient",
     "A gradient is left unsummed: the ranks do not agree on the gradient of {}. Call the model "
     "through its DDP wrapper, keep every parameter inside it, and run the last backward pass of a "
     "step outside no_sync()."},
    {"initial_weights", "initial_weights",
     "The initial weights differ. Use the same seed for them on any number of ranks."},
    {"learning_rate", "update",
     "The learning rate is {:.4g}, not {:.4g}. With one global batch, neither the rate nor its "
     "schedule should depend on the number of ranks."},
    {"not_finite", "not_finite",
     "The weights hold NaNs or infinities, so they cannot be compared."},
    {"other_update", "update",
     "The gradients agree, but the optimizer computes different weights from them."},
    {"loss_scale", "loss_scale",
     "A wrong loss scale: the gradients point the same way, but are {:.4g} times as large. DDP "
     "averages over the ranks, so take the mean over a rank's batch and do not divide by their "
     "number again; after an all_reduce of your own, do divide."},
    {"grown_rounding", "grown_rounding",
     "Perhaps rounding that training has amplified: the gap was already {:.1e} before. Check fewer "
     "steps with --steps, or raise --tolerance."},
    {"repeated_sample", "repeated_sample",
     "A sample is seen twice: {} of this step's samples come more often than in the first run. "
     "Give each rank a share of its own; DistributedSampler also repeats samples, to pad an epoch "
     "that the ranks do not divide."},
    {"other_samples", "other_samples",
     "The step trains on different samples: {} on all ranks together, compared with {} in the "
     "first run. Divide one global batch among the ranks, and shuffle and augment it in the same "
     "way on any layout."},
    {"other_gradients", "rank_dependent",
     "The same samples give different gradients. Look for dropout or other draws, BatchNorm, a "
     "mean over batches of unequal size, or a type that rounds more coarsely than the tolerance."},

    // The tracer has found the origin of a difference (distinit_tracer.origin).
    {"unseeded_generator", "unseeded",
     "A random generator is made or seeded without a seed. Give it one."},
    {"unseeded_torch", "unseeded",
     "PyTorch's generator is in a different state in each run. Call torch.manual_seed(SEED) at the "
     "start, on every rank."},
    {"unseeded_numpy", "unseeded",
     "NumPy's global generator has no fixed seed. Call numpy.random.seed(SEED); a loader's workers "
     "take their seeds from torch.manual_seed."},
    {"unseeded_random", "unseeded",
     "The generator of the module random has no fixed seed. Call random.seed(SEED); a loader's "
     "workers take their seeds from torch.manual_seed."},
    {"entropy", "unseeded",
     "A value comes from the system's entropy or from the process ID. Draw it from a seeded "
     "generator."},
    {"sample_order", "unseeded",
     "The loader's samples come in a different order in each run. Call torch.manual_seed(SEED), or "
     "seed the sampler's own generator."},
    {"hash_order", "hash_order",
     "The order of a set, and the result of hash() or id(), change from process to process. Use "
     "sorted(), or a hash from hashlib."},
    {"folder_order", "folder_order", "A folder lists its files in no fixed order. Use sorted()."},
    {"clock", "clock", "A value comes from the clock. Use a constant, or the step's number."},
    {"uninitialized", "uninitialized",
     "Memory is read before all of it has been written. Use zeros() in place of empty()."},
    {"race", "race",
     "A race: threads write or deliver in the order in which they finish. Give each thread a "
     "result of its own, and combine the results in a fixed order."},
    {"kernel", "kernel",
     "The operator gives different outputs for equal inputs, as kernels with atomic additions do. "
     "Call torch.use_deterministic_algorithms(True)."},
    {"collective", "collective",
     "All ranks sent the same values in both runs, but received different ones. Fix the algorithm "
     "and the hosts, or sum with distinit.torch.GradientSum."},
    {"outside_value", "outside_value",
     "A value that no PyTorch operator made differs here, or the script takes another path. Look "
     "for a library that draws without a seed, as scikit-learn and SciPy do from NumPy's global "
     "generator, or for a file that changes between runs."},
});

}  // namespace

Cause format_cause(std::string_view symptom, fmt::format_args values) {
  const auto* const entry = std::ranges::find(cause_table, symptom, &CauseEntry::symptom);
  if (entry == cause_table.end())
    throw std::logic_error(fmt::format("the table of causes has no entry for {}", symptom));
  return {std::string(entry->kind), fmt::vformat(entry->text, values)};
}

}  // namespace distinit::cli
