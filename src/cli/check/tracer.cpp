#include "cli/check/tracer.hpp"

#include <fmt/format.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using Answer = nlohmann::json;

struct CarriedFile {
  std::string_view path;
  std::string_view text;
};

constexpr auto tracer_files = std::to_array<CarriedFile>({
#include "tracer_files.inc"
});

void write_or_fail(const std::filesystem::path& path, std::string_view text) {
  std::error_code error;
  create_directories(path.parent_path(), error);
  if (!error) error = detail::write_file(path, text);
  if (error) {
    detail::fail(ErrorKind::system, "cannot write {}: {}", detail::in_quotes(path.string()),
                 error.message());
  }
}

/// Whatever goes wrong is in the answer's "failure".
Answer ask(Supervisor& supervisor, const std::string& python, const std::filesystem::path& folder,
           const Answer& question) {
  const auto in = folder / "question.json";
  const auto out = folder / "answer.json";
  const auto log = folder / "answer.txt";
  write_or_fail(in, question.dump());
  write_or_fail(out, "");
  // Isolated, so that no module of the user's takes the place of one of Python's.
  const ChildEnd end = supervisor.run(
      {{python, "-I", "-S", folder, in, out}, detail::read_environment()}, log, Seconds(0));
  Answer answer = Answer::parse(std::ifstream(out), nullptr, /*allow_exceptions=*/false);
  if (answer.is_object()) return answer;
  if (end.status == 128 + SIGKILL) {
    return {
        {"failure", python + " was killed while it compared the runs, perhaps for lack of memory"},
        {"is_undecided", true}};
  }
  return {
      {"failure", fmt::format("{} could not compare the runs; it must be Python 3.10 or later\n{}",
                              python, log_tail_of(end_of_file(log, 4096)))}};
}

template <class Value>
Answer value_or_null(const std::optional<Value>& value) {
  return value ? Answer(*value) : Answer();
}

/// A file's name may hold any bytes, while a string in JSON must be UTF-8.
Answer json_of(const std::filesystem::path& path) {
  return {{"path_bytes", std::vector<unsigned char>(path.native().begin(), path.native().end())}};
}

Answer json_of(const Window& window) {
  Answer json{{"step", window.step}};
  if (window.batch) json["batch"] = *window.batch;
  return json;
}

Window window_of(const Answer& json) {
  Window window{.step = json.at("step")};
  if (json.contains("batch")) window.batch = json["batch"];
  return window;
}

std::optional<StepPlace> step_place_in(const Answer& answer, const char* key) {
  if (!answer.contains(key)) return std::nullopt;
  const Answer& json = answer[key];
  StepPlace place{.step = json.at("step"), .tensor = json.at("tensor")};
  if (json.contains("rank")) place.rank = json["rank"];
  return place;
}

std::optional<SourceLine> source_line_in(const Answer& origin, const char* key) {
  const Answer json = origin.value(key, Answer());
  if (json.is_null()) return std::nullopt;
  return SourceLine{json.at("file"), json.at("line"), json.at("first_line"), json.at("context")};
}

void take_cause(const Answer& answer, Run& run) {
  if (answer.contains("cause")) run.causes = {{answer["cause"].at(0), answer["cause"].at(1)}};
}

}  // namespace

Tracer::Tracer(std::filesystem::path folder, Supervisor& supervisor,
               std::optional<double> tolerance, bool measures)
    : folder_(std::move(folder)),
      supervisor_(supervisor),
      tolerance_(tolerance),
      measures_(measures) {
  for (const auto& [path, text] : tracer_files) write_or_fail(folder_ / path, text);
}

detail::Environment Tracer::variables(const RunFiles& files, const Recording& recording,
                                      const detail::Environment& environment) const {
  if (folder_.string().find(':') != std::string::npos) {
    detail::fail_input("PYTHONPATH cannot hold {}, which has a colon; name another with --keep",
                       detail::in_quotes(folder_.string()));
  }
  write_or_fail(files.steps() / "python", "");
  Answer window = recording.window ? json_of(*recording.window) : Answer();
  if (recording.window) window["filling"] = recording.filling;
  const Answer settings{{"folder", files.steps().string()},
                        {"steps", value_or_null(recording.steps)},
                        {"measures", measures_ && !recording.window},
                        {"window", window}};
  const auto own_path = detail::variable(environment, "PYTHONPATH");
  return {{"_DISTINIT_TRACER", settings.dump()},
          {"PYTHONPATH", folder_.string() + (own_path ? ":" + *own_path : "")},
          // Else `distinit exec` says that it drew a seed, which the script never sees.
          {"DISTINIT_LOG_LEVEL", "error"},
          // `distinit exec` would pin it, and so hide a dependence on it.
          {"PYTHONHASHSEED", detail::variable(environment, "PYTHONHASHSEED").value_or("random")}};
}

void Tracer::compare_steps(const RunFiles& expected, const RunFiles& found, int ranks, Run& run) {
  python_ = end_of_file(found.steps() / "python", 4096);
  if (python_.empty()) {
    run.failure =
        "it could not be traced: no Python loaded the tracer\nIt comes through PYTHONPATH, so "
        "leave "
        "out Python's flags -I, -E and -S, and do not replace that variable.";
    return;
  }
  const Answer answer = ask(supervisor_, python_, folder_,
                            {{"about", "runs"},
                             {"expected", json_of(expected.steps())},
                             {"found", json_of(found.steps())},
                             {"ranks", ranks},
                             {"tolerance", value_or_null(tolerance_)},
                             {"measures", measures_}});
  run.failure = answer.value("failure", "");
  if (!run.failure.empty()) return;
  StepComparison& steps =
      run.steps.emplace(StepComparison{.steps = answer.at("steps"),
                                       .records = answer.at("records"),
                                       .first = step_place_in(answer, "difference"),
                                       .is_tolerated = answer.value("is_tolerated", false),
                                       .breach = step_place_in(answer, "breach")});
  if (answer.contains("window")) steps.window = window_of(answer["window"]);
  for (const Answer& gap : answer.value("gaps", Answer::array()))
    steps.gaps.push_back({gap.at("step"), gap.at("gradients"), gap.at("weights")});
  take_cause(answer, run);
}

void Tracer::find_origin(const RunFiles& expected, const RunFiles& found, Run& run) const {
  StepComparison& steps = *run.steps;
  const Answer answer = ask(supervisor_, python_, folder_,
                            {{"about", "origin"},
                             {"expected", json_of(expected.steps())},
                             {"found", json_of(found.steps())},
                             {"window", json_of(*steps.window)}});
  steps.origin_failure = answer.value("failure", "");
  if (answer.contains("window")) steps.window = window_of(answer["window"]);
  if (!answer.contains("origin")) return;
  const Answer& origin = answer["origin"];
  steps.origin = {.step = origin.at("step"),
                  .rank = origin.at("rank"),
                  .kind = origin.at("kind"),
                  .operator_name = origin.at("operator"),
                  .place = source_line_in(origin, "place"),
                  .source = source_line_in(origin, "source"),
                  .entry = source_line_in(origin, "entry")};
  take_cause(answer, run);
}

TensorFileComparison Tracer::compare_tensors(const std::filesystem::path& expected,
                                             const std::filesystem::path& found) const {
  const Answer answer = ask(supervisor_, python_, folder_,
                            {{"about", "files"},
                             {"expected", json_of(expected)},
                             {"found", json_of(found)},
                             {"tolerance", value_or_null(tolerance_)}});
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

}  // namespace distinit::cli
