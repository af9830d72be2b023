// Translates a rank's plan into the environment variables of PyTorch, TensorFlow, JAX and the maths
// libraries. It also reports variables of the user's that contradict the plan.

#include "plan/variables.hpp"

#include <fmt/format.h>

#include <array>

#include "options/settings.hpp"
#include "options/values.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr std::array intra_op_variables{"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS",
                                        "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
                                        "TF_NUM_INTRAOP_THREADS"};

constexpr std::string_view xla_deterministic_flag = "--xla_gpu_deterministic_ops";

Environment thread_variables(const ThreadPlan& threads) {
  Environment variables{{"TF_NUM_INTEROP_THREADS", std::to_string(threads.inter_op)}};
  for (const char* name : intra_op_variables) variables[name] = std::to_string(threads.intra_op);
  return variables;
}

/// The limit as a share of the rank's first GPU, which is how frameworks take it.
std::optional<double> memory_fraction(const GpuPlan& plan, const Options& options) {
  const MemoryLimit limit = *parse_memory_limit(*options.gpu_memory_limit);
  if (limit.percent > 0) return limit.percent / 100;
  if (limit.bytes == 0 || plan.devices.empty() || plan.devices[0].memory_bytes == 0)
    return std::nullopt;
  return static_cast<double>(limit.bytes) / static_cast<double>(plan.devices[0].memory_bytes);
}

Environment memory_variables(const GpuPlan& plan, const Options& options,
                             const Environment& inherited, Target target) {
  const bool grows = *options.gpu_memory_growth;
  Environment variables{{"TF_FORCE_GPU_ALLOW_GROWTH", grows ? "true" : "false"},
                        {"XLA_PYTHON_CLIENT_PREALLOCATE", grows ? "false" : "true"}};
  const auto fraction = memory_fraction(plan, options);
  if (!fraction) return variables;

  // Every JAX reads the older name, but fails if the newer one is set too.
  if (!variable(inherited, "XLA_CLIENT_MEM_FRACTION")) {
    variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = fmt::format("{:.6f}", *fraction);
  }
  // Older PyTorch versions reject this key, so it is only set where no function call can set the
  // limit.
  if (target == Target::other_program && !variable(inherited, "PYTORCH_ALLOC_CONF")) {
    variables["PYTORCH_CUDA_ALLOC_CONF"] =
        fmt::format("per_process_memory_fraction:{:.6f}", *fraction);
  }
  return variables;
}

bool holds_memory_fraction(std::string_view allocator_settings) {
  return allocator_settings.find("per_process_memory_fraction") != std::string_view::npos;
}

void warn_of_lost_limit(const GpuPlan& plan, const Environment& inherited, Findings& findings) {
  if (plan.devices.empty() || plan.devices[0].memory_limit_bytes == 0) return;
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (holds_memory_fraction(variable(inherited, name).value_or(""))) return;
  }
  for (const char* name : {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}) {
    if (variable(inherited, name)) return;
  }
  findings.warnings.push_back(fmt::format(
      "gpu_memory_limit of {} MiB does not reach the program, which takes a fraction of the GPU, "
      "since the GPU's size is unknown ({}). Set PYTORCH_CUDA_ALLOC_CONF="
      "per_process_memory_fraction:F or XLA_PYTHON_CLIENT_MEM_FRACTION=F yourself",
      plan.devices[0].memory_limit_bytes >> 20U, plan.unknown_size));
}

}  // namespace

Environment variables_for(const RankPlan& plan, const Options& options,
                          const Environment& inherited, Target target) {
  Environment variables = memory_variables(plan.gpu, options, inherited, target);
  if (*options.deterministic) {
    variables.insert({{"CUBLAS_WORKSPACE_CONFIG", ":4096:8"},
                      {"FLASH_ATTENTION_DETERMINISTIC", "1"},
                      {"TF_DETERMINISTIC_OPS", "1"}});
  }
  if (!*options.tf32) variables.emplace("NVIDIA_TF32_OVERRIDE", "0");
  // The user's values are kept for the variables so far, but not for those after the erase_if.
  if (target == Target::other_program) variables.merge(thread_variables(plan.threads));
  std::erase_if(variables,
                [&](const auto& entry) { return variable(inherited, entry.first).has_value(); });
  if (target == Target::own_process) variables.merge(thread_variables(plan.threads));

  const std::string xla_flags = variable(inherited, "XLA_FLAGS").value_or("");
  if (*options.deterministic && !plan.gpu.devices.empty() &&
      xla_flags.find(xla_deterministic_flag) == std::string::npos) {
    variables["XLA_FLAGS"] = trimmed(fmt::format("{} {}=true", xla_flags, xla_deterministic_flag));
  }
  return variables;
}

void check_kept_variables(const RankPlan& plan, const Options& options,
                          const Environment& inherited, Target target, Findings& findings) {
  const auto problem_with = [&](const char* name, std::string_view option, const auto& suits) {
    const auto value = variable(inherited, name);
    if (!value || suits(*value)) return std::string();
    return fmt::format("{} was set to {} and is left unchanged, which defeats {}; unset it", name,
                       in_quotes(*value), option);
  };
  const auto warn_unless = [&](const char* name, std::string_view option, const auto& suits) {
    const std::string problem = problem_with(name, option, suits);
    if (!problem.empty()) findings.warnings.push_back(problem);
  };
  const auto require = [&](const char* name, std::string_view option, const auto& suits) {
    if (!*options.strict) return warn_unless(name, option, suits);
    const std::string problem = problem_with(name, option, suits);
    if (!problem.empty()) findings.errors.push_back(with_strict_hint(problem));
  };
  if (*options.deterministic) {
    require("CUBLAS_WORKSPACE_CONFIG", "deterministic",
            [](std::string_view value) { return value == ":4096:8" || value == ":16:8"; });
    require("FLASH_ATTENTION_DETERMINISTIC", "deterministic",
            [](std::string_view value) { return value == "1"; });
    require("TF_DETERMINISTIC_OPS", "deterministic",
            [](std::string_view value) { return parse_switch(value) == true; });
    require("XLA_FLAGS", "deterministic", [](std::string_view value) {
      return lower_case(value).find(fmt::format("{}=false", xla_deterministic_flag)) ==
             std::string::npos;
    });
  }
  if (!*options.tf32) {
    require("NVIDIA_TF32_OVERRIDE", *options.deterministic ? "deterministic" : "tf32=off",
            [](std::string_view value) { return value == "0"; });
  }
  if (target == Target::own_process) return;

  if (*options.deterministic || *options.intra_op_threads > 0 || !*options.allow_parallel_threads) {
    const std::string count = counted(plan.threads.intra_op, "thread");
    for (const char* name : intra_op_variables) {
      warn_unless(name, fmt::format("the plan of {} ({})", count, plan.threads.reason),
                  [&](std::string_view value) {
                    return parse_number<int>(value) == plan.threads.intra_op;
                  });
    }
  }
  if (!memory_fraction(plan.gpu, options)) return warn_of_lost_limit(plan.gpu, inherited, findings);
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    warn_unless(name, "gpu_memory_limit unless it holds per_process_memory_fraction",
                holds_memory_fraction);
  }
}

}  // namespace distinit::detail
