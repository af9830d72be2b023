#include "cli/check/tracer.hpp"

#include <fmt/format.h>

#include <array>
#include <distinit/log.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/check/rank_traces.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using Answer = nlohmann::json;

struct EmbeddedFile {
  std::string_view path;
  std::string_view text;
};

constexpr auto tracer_files = std::to_array<EmbeddedFile>({
#include "tracer_files.inc"
});

/// Runs the tracer's __main__.py on a question. If that fails, the answer has a "failure".
Answer ask(Supervisor& supervisor, const std::string& python, const std::filesystem::path& folder,
           const std::vector<std::string>& question) {
  const auto out = folder / "answer.json";
  const auto log = folder / "answer.txt";
  write_helper_file(out, "");
  // With -I and -S, none of the user's modules can take the place of one of Python's.
  std::vector<std::string> words{python, "-I", "-S", folder, out};
  words.insert(words.end(), question.begin(), question.end());
  const ChildEnd end =
      supervisor.run({words, detail::read_environment()}, log, /*limit=*/Seconds(0));
  Answer answer = Answer::parse(std::ifstream(out), nullptr, /*allow_exceptions=*/false);
  if (answer.is_object()) return answer;
  if (end.status == 128 + SIGKILL) {
    return {
        {"failure", python + " was killed while it compared the runs, perhaps for lack of memory"},
        {"is_undecided", true}};
  }
  return {
      {"failure", fmt::format("{} could not compare the runs; it must be Python 3.10 or later\n{}",
                              python, log_tail_of(end_of_file(log, /*bytes=*/4096)))}};
}

template <class Value>
Answer value_or_null(const std::optional<Value>& value) {
  return value ? Answer(*value) : Answer();
}

}  // namespace

Tracer::Tracer(std::filesystem::path folder, Supervisor& supervisor,
               std::optional<double> tolerance)
    : folder_(std::move(folder)), supervisor_(supervisor), tolerance_(tolerance) {
  for (const auto& [path, text] : tracer_files) write_helper_file(folder_ / path, text);
}

detail::Environment Tracer::variables(const RunFiles& files, const Recording& recording,
                                      const detail::Environment& environment) const {
  if (folder_.string().find(':') != std::string::npos) {
    detail::fail_input("PYTHONPATH cannot hold {}, which has a colon; name another with --keep",
                       detail::in_quotes(folder_.string()));
  }
  write_helper_file(files.tracer_folder() / "python", "");
  Answer settings{{"folder", files.tracer_folder().string()},
                  {"steps", value_or_null(recording.steps)},
                  {"sketches", recording.has_sketches},
                  {"window", nullptr}};
  if (const auto& window = recording.window) {
    settings["window"] = {{"step", window->step},
                          {"batch", value_or_null(window->batch)},
                          {"filling", recording.filling}};
  }
  const auto users_path = detail::variable(environment, "PYTHONPATH");
  return {{"_DISTINIT_TRACER", settings.dump()},
          {"PYTHONPATH", folder_.string() + (users_path ? ":" + *users_path : "")},
          // Otherwise `distinit exec` says that it drew a seed, which the script never sees.
          {"DISTINIT_LOG_LEVEL", "error"},
          // `distinit exec` would pin the hash seed, and so hide a dependence on it.
          {"PYTHONHASHSEED", detail::variable(environment, "PYTHONHASHSEED").value_or("random")}};
}

void Tracer::collect(Attempt& attempt, bool is_portable) try {
  // Each Python that loads the tracer writes its own path to this file.
  const std::string python = end_of_file(attempt.files.tracer_folder() / "python", /*bytes=*/4096);
  if (python.empty()) {
    detail::fail_input(
        "it could not be traced: no Python loaded the tracer\nIt comes through PYTHONPATH, so "
        "leave out Python's flags -I, -E and -S, and do not replace that variable.");
  }
  python_ = python;
  merge_rank_traces(attempt, is_portable);
} catch (const std::exception& error) {
  attempt.tracer_failure = error.what();
}

void Tracer::find_origin(const RunFiles& expected, const RunFiles& found, StepComparison& steps,
                         const std::filesystem::path& trace) const {
  TraceReader one = TraceReader::open(expected.trace());
  TraceReader other = TraceReader::open(found.trace());
  const int ranks = one.summary().header.ranks;
  const std::optional<Window> window = compare_steps(one, other, std::nullopt).window;
  if (!window || other.summary().header.ranks != ranks) return;
  // These two runs may diverge at another place than the first two did. The operators of step 0 are
  // always recorded.
  const bool is_recorded = window == steps.window || window == Window{.step = 0};
  steps.window = window;
  if (!is_recorded) return;

  Answer answer =
      ask(supervisor_, python_, folder_,
          {"origin", expected.tracer_folder(), found.tracer_folder(), std::to_string(ranks)});
  steps.origin_failure = answer.value("failure", "");
  if (!answer.contains("symptom")) return;
  const Cause cause = cause_of(answer["symptom"].get<std::string>());
  answer.erase("symptom");
  answer.update({{"type", "origin"},
                 {"step", window->step},
                 {"kind", cause.kind},
                 {"cause", cause.text},
                 {"digests", steps.first_digests}});
  steps.origin = std::get<Origin>(parse_trace_line(answer.dump()));
  if (!(std::ofstream(trace, std::ios::app) << answer.dump() << '\n' << std::flush))
    log(LogLevel::warn, "cannot add the origin to the trace " + detail::in_quotes(trace.string()));
}

TensorFileComparison Tracer::compare_tensors(const std::filesystem::path& expected,
                                             const std::filesystem::path& found) const {
  const Answer answer = ask(supervisor_, python_, folder_,
                            {"files", expected, found, value_or_null(tolerance_).dump()});
  // Bytes cannot tell whether a difference is within the tolerance.
  const bool needs_values = tolerance_ && answer.contains("failure");
  return TensorFileComparison{.failure = answer.value("failure", ""),
                              .is_undecided = needs_values || answer.value("is_undecided", false),
                              .tensors = answer.value("tensors", 0U),
                              .differing = answer.value("differing", 0U),
                              .name = answer.value("name", ""),
                              .text = answer.value("text", ""),
                              .gap = answer.value("gap", 0.0),
                              .is_tolerated = answer.value("is_tolerated", false)};
}

CheckpointReport Tracer::compare_checkpoints(const std::string& first, const std::string& second,
                                             bool as_json) const {
  const Answer answer =
      ask(supervisor_, python_, folder_, {"checkpoints", first, second, Answer(as_json).dump()});
  if (answer.contains("failure")) detail::fail_input("{}", answer.value("failure", ""));
  return {.text = answer.value("report", ""), .is_identical = answer.value("is_identical", false)};
}

}  // namespace distinit::cli
