// The command line of distinit-train, and the defaults of its two models.

#include "settings.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <distinit/context.hpp>
#include <filesystem>

#include "refuse.hpp"
#include "support/text.hpp"

namespace trainer {
namespace {

constexpr std::int64_t max_steps = 1'000'000'000;
constexpr int max_batch = 65'536;

/// CLI11's own conversion would read "010" as 8, and let "nan" through a range check.
template <class Number>
void add_number(CLI::App& app, const std::string& flag, Number& target, Number low, Number high,
                const std::string& help) {
  const auto store = [=, &target](const std::string& typed) {
    const auto number = distinit::detail::parse_number<Number>(distinit::detail::trimmed(typed));
    const bool is_in_range = number >= low && number <= high;
    if (!is_in_range) {
      refuse("{} is '{}'; give a {}number from {} to {}", flag, typed,
             std::is_integral_v<Number> ? "whole " : "", low, high);
    }
    target = *number;
  };
  app.add_option_function<std::string>(flag, store, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X");
}

void add_choice(CLI::App& app, const std::string& flag, const std::vector<std::string>& choices,
                const std::function<void(const std::string&)>& store, const std::string& help) {
  app.add_option_function<std::string>(flag, store, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case))
      ->type_name("NAME");
}

/// Refuses an empty path. An unset shell variable would otherwise turn off resuming or saving.
CLI::Option* add_path(CLI::App& app, const std::string& flag, std::string& target,
                      const std::string& help) {
  const auto store = [flag, &target](const std::string& path) {
    if (path.empty()) refuse("{} is empty; name a file, or leave the flag out", flag);
    target = path;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("FILE");
}

void add_flags(CLI::App& app, Settings& settings) {
  const auto add_interval = [&](const std::string& flag, std::int64_t& steps, const char* help) {
    add_number<std::int64_t>(app, flag, steps, 0, max_steps, help);
  };

  // Flags take effect in this order, so the model's defaults come first.
  add_choice(
      app, "--model", {"small", "bert-1"},
      [&](const std::string& model) { settings = settings_for(model); }, "The model (small)");
  app.add_option("--data", settings.data, "UTF-8 text, the same on every host")
      ->type_name("FILE")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->required();
  add_interval("--steps", settings.steps, "Stop after this step (100)");
  add_number(app, "--batch", settings.batch, 1, max_batch,
             "Samples in a step, over all ranks (32; bert-1: 8)");
  add_number(app, "--leaves", settings.leaves, 1, max_batch,
             "Micro-batches in a step; ranks beyond these are idle (8)");
  add_number(app, "--learning-rate", settings.learning_rate, 0.0, 1000.0,
             "The step size (0.002; bert-1: 0.1)");
  add_number(app, "--dropout", settings.dropout, 0.0, 0.99, "The dropout probability (0.1)");
  add_choice(
      app, "--sum", {"tree", "plain"},
      [&](const std::string& sum) { settings.plain_sum = sum == "plain"; },
      "plain is MPI_Allreduce, whose bits depend on the layout (tree)");
  app.add_flag_callback(
      "--no-audit", [&] { settings.audit = false; }, "Neither compare ranks nor record a trace");

  add_path(app, "--checkpoint", settings.checkpoint, "Save here, on rank 0's host");
  CLI::Option* const resume =
      add_path(app, "--resume", settings.resume,
               "Resume from this checkpoint; auto takes that of --checkpoint, if it exists");
  add_path(app, "--init-from", settings.init_from,
           "Start from the matching weights of a safetensors file")
      ->excludes(resume);
  add_interval("--checkpoint-every", settings.checkpoint_every, "Also save every N steps");
  add_interval("--validate-every", settings.validate_every, "Also validate every N steps (100)");
  add_interval("--audit-every", settings.audit_every,
               "Compare the ranks' weights every N steps (1)");
  add_interval("--report-every", settings.report_every, "Show progress every N steps (10)");
}

void check_together(const Settings& settings) {
  if (settings.checkpoint_every > 0 && settings.checkpoint.empty()) {
    refuse("--checkpoint-every needs a file to write; add --checkpoint FILE");
  }
  for (const std::string& file : settings.data) {
    std::error_code absent;
    if (std::filesystem::equivalent(file, settings.checkpoint, absent)) {
      refuse("--checkpoint would overwrite the data file '{}'; choose another name", file);
    }
  }
}

/// Only rank 0's answer counts, since only its host reads checkpoints.
void resolve_automatic_resume(Settings& settings) {
  if (settings.resume != "auto") return;
  if (settings.checkpoint.empty())
    refuse("--resume auto needs to know the file; add --checkpoint FILE");
  std::error_code error;
  const bool is_absent = !std::filesystem::exists(settings.checkpoint, error) && !error;
  settings.resume = is_absent ? "" : settings.checkpoint;
}

}  // namespace

Settings settings_for(const std::string& model) {
  if (model == "bert-1") {
    return {.model = model,
            .shape = {.vocabulary = 30'522,
                      .tokens = 128,
                      .predictions = 20,
                      .layers = 1,
                      .hidden = 768,
                      .heads = 12,
                      .feed_forward = 3072,
                      .pooled = 10},
            .update_rule = UpdateRule::sgd,
            .learning_rate = 0.1,
            .batch = 8};
  }
  if (model != "small") refuse("there is no model '{}'; choose small or bert-1", model);
  return {.model = model,
          .shape = {.vocabulary = 2048,
                    .tokens = 32,
                    .predictions = 5,
                    .layers = 2,
                    .hidden = 48,
                    .heads = 2,
                    .feed_forward = 96,
                    .pooled = 48},
          .update_rule = UpdateRule::adamw,
          .learning_rate = 0.002,
          .batch = 32};
}

CommandLine read_command_line(int argc, const char* const* argv) {
  CommandLine line{.settings = settings_for("small")};
  CLI::App app("Trains a BERT on your text, to the same bits on any number of ranks.",
               "distinit-train");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.set_version_flag("--version", fmt::format("distinit-train {}\n", distinit::version()));
  app.footer(distinit::Flags::help());
  add_flags(app, line.settings);
  try {
    app.parse(argc, argv);
    check_together(line.settings);
    resolve_automatic_resume(line.settings);
  } catch (const CLI::CallForHelp&) {
    line.help_text = app.help();
  } catch (const CLI::CallForVersion& version) {
    line.help_text = version.what();
  } catch (const CLI::ParseError& error) {
    line.usage_error = fmt::format("{}; see distinit-train --help", error.what());
  } catch (const distinit::Error& error) {
    line.usage_error = error.what();
  }
  return line;
}

}  // namespace trainer
