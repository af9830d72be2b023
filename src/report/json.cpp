// The report as JSON. Scripts rely on these keys, which docs/formats.md describes.

#include <nlohmann/json.hpp>

#include "report/findings.hpp"

namespace distinit::cli {
namespace {

using ReportJson = nlohmann::ordered_json;

constexpr int report_format = 1;

template <class Value>
ReportJson or_null(const std::optional<Value>& value) {
  return value ? ReportJson(*value) : ReportJson();
}

ReportJson null_if_everywhere(int leaf_or_rank) {
  return leaf_or_rank == Record::everywhere ? ReportJson() : ReportJson(leaf_or_rank);
}

ReportJson record_json(const std::optional<Record>& record) {
  if (!record) return {};
  ReportJson json{{"step", record->step}};
  json.update(ReportJson::parse("{" + json_members(*record) + "}"));
  return json;
}

std::string_view kind_of(const Difference& difference) {
  if (!difference.found) return "missing";
  if (!difference.expected) return "extra";
  if (difference.expected->name != difference.found->name) return "name";
  if (difference.severity == Severity::unmatched) return "form";
  return difference.severity == Severity::rounding ? "rounding" : "gross";
}

ReportJson difference_json(const Difference& difference) {
  const bool has_gap = difference.severity != Severity::unmatched;
  return {{"step", difference.either().step},
          {"pass", difference.position.pass + 1},
          {"tensor", difference.either().name},
          {"leaf", null_if_everywhere(difference.either().leaf)},
          {"rank", difference.found ? null_if_everywhere(difference.found->rank) : ReportJson()},
          {"kind", kind_of(difference)},
          {"gap", has_gap ? ReportJson(gap_between(*difference.expected, *difference.found))
                          : ReportJson()},
          {"expected", record_json(difference.expected)},
          {"found", record_json(difference.found)}};
}

ReportJson spread_json(const Comparison& comparison) {
  const Spread& spread = comparison.spread;
  ReportJson tensors = ReportJson::array();
  for (const StepMap::Row& row : comparison.map.rows()) {
    if (row.differs()) tensors.push_back(row.name);
  }
  return {{"records", spread.records},
          {"differing_records", spread.differing_records},
          {"steps", spread.steps},
          {"differing_steps", spread.differing_steps},
          {"last_differing_step", spread.last_difference.step},
          {"largest_gap", spread.largest_gap},
          {"tensors", tensors},
          {"more_tensors", comparison.map.overflow().differs()}};
}

ReportJson trace_json(const TraceSummary& trace) {
  return {{"seed", trace.header.is_from_tracer ? ReportJson() : ReportJson(trace.header.seed)},
          {"ranks", trace.header.ranks},
          {"layout", trace.header.layout},
          {"steps", trace.steps},
          {"records", trace.records},
          {"compared_steps", trace.compared_steps()},
          {"compared_records", trace.compared_records()},
          {"finished", trace.finished},
          {"first_non_finite", record_json(trace.first_non_finite)},
          {"settings", trace.header.settings}};
}

ReportJson divergence_json(const Divergence& divergence) {
  return {{"step", divergence.step},
          {"tensor", divergence.tensor},
          {"ranks", divergence.ranks},
          {"element", or_null(divergence.element)},
          {"message", divergence.message}};
}

ReportJson tensors_json(const TensorFileComparison& tensors) {
  return {{"count", tensors.tensors},
          {"differing", tensors.differing},
          {"first", tensors.differing > 0 ? ReportJson(tensors.name) : ReportJson()},
          {"gap", tensors.gap}};
}

ReportJson output_json(const OutputComparison& output) {
  return {{"path", output.path},
          {"differs", output.differs()},
          {"bytes", output.found_bytes},
          {"first_differing_byte", or_null(output.first_differing_byte)},
          {"tensors", output.is_by_tensor() ? tensors_json(*output.tensors) : ReportJson()}};
}

ReportJson line_json(const std::optional<SourceLine>& line) {
  if (!line) return {};
  return {{"file", line->file}, {"line", line->line}, {"text", line->text()}};
}

ReportJson origin_json(const Origin& origin) {
  ReportJson json{{"step", origin.step},
                  {"rank", origin.rank},
                  {"kind", origin.cause.kind},
                  {"operator", origin.operator_name},
                  {"file", ReportJson()},
                  {"line", ReportJson()},
                  {"text", ReportJson()},
                  {"source", line_json(origin.source)},
                  {"entry", line_json(origin.entry)}};
  if (origin.place) json.update(line_json(origin.place));
  return json;
}

ReportJson step_place_json(const std::optional<StepPlace>& place) {
  if (!place) return {};
  return {{"step", place->step}, {"tensor", place->tensor}, {"rank", or_null(place->rank)}};
}

ReportJson steps_json(const StepComparison& steps, const TraceSummary& trace) {
  ReportJson gaps = ReportJson::array();
  for (const StepGap& gap : steps.gaps)
    gaps.push_back({{"step", gap.step}, {"gradients", gap.gradients}, {"weights", gap.weights}});
  return {{"count", trace.compared_steps()},
          {"records", trace.compared_records()},
          {"past_tolerance", step_place_json(steps.breach)},
          {"gaps", gaps}};
}

ReportJson first_difference_json(const Run& run) {
  if (run.steps) return step_place_json(run.steps->first);
  const bool differs = run.comparison && run.comparison->first;
  return differs ? difference_json(*run.comparison->first) : ReportJson();
}

ReportJson run_json(const Run& run) {
  const bool differs = run.comparison && run.comparison->first;
  const bool diverges = run.trace && run.trace->divergence;
  const bool is_traced = run.trace && run.trace->header.is_from_tracer;
  ReportJson outputs = ReportJson::array();
  for (const OutputComparison& output : run.outputs) outputs.push_back(output_json(output));
  ReportJson causes = ReportJson::array();
  for (const Cause& cause : run.causes)
    causes.push_back({{"kind", cause.kind}, {"text", cause.text}});
  return {
      {"name", run.name},
      {"layout", run.layout},
      {"cpu", run.cpu.empty() ? ReportJson() : ReportJson(run.cpu)},
      {"verdict", key_for(run.verdict)},
      {"seconds", or_null(run.seconds)},
      {"failure", run.failure.empty() ? ReportJson() : ReportJson(run.failure)},
      {"log_tail", run.log_tail.empty() ? ReportJson() : ReportJson(run.log_tail)},
      {"divergence", diverges ? divergence_json(*run.trace->divergence) : ReportJson()},
      {"first_difference", first_difference_json(run)},
      {"origin", run.steps && run.steps->origin ? origin_json(*run.steps->origin) : ReportJson()},
      {"steps",
       is_traced ? steps_json(run.steps.value_or(StepComparison()), *run.trace) : ReportJson()},
      {"spread", differs ? spread_json(*run.comparison) : ReportJson()},
      {"output", run.outputs.empty() ? ReportJson() : output_json(*run.worst_output())},
      {"outputs", outputs},
      {"causes", causes},
      {"trace", run.trace ? trace_json(*run.trace) : ReportJson()}};
}

}  // namespace

std::string json_report(const Report& report) {
  ReportJson runs = ReportJson::array();
  for (const Run& run : report.runs) runs.push_back(run_json(run));
  ReportJson notes = ReportJson::array();
  for (const Note& note : report.notes) notes.push_back({{"kind", note.kind}, {"text", note.text}});
  // The run that decides the verdict is repeated at the top, so that simple scripts can stop there.
  const ReportJson worst = run_json(report.worst_run());
  const ReportJson json{{"format", report_format},
                        {"command", report.command},
                        {"program", report.program},
                        {"verdict", key_for(report.verdict())},
                        {"summary", headline_of(report)},
                        {"divergence", worst["divergence"]},
                        {"first_difference", worst["first_difference"]},
                        {"origin", worst["origin"]},
                        {"spread", worst["spread"]},
                        {"causes", worst["causes"]},
                        {"notes", notes},
                        {"runs", runs}};
  // ASCII only, so that no name can send escape sequences to the terminal that shows it.
  return json.dump(2, ' ', /*ensure_ascii=*/true, ReportJson::error_handler_t::replace) + "\n";
}

}  // namespace distinit::cli
