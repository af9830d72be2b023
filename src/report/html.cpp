// The report as one self-contained HTML page, with a map of steps and tensors for each run.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <distinit/context.hpp>
#include <numeric>

#include "launch/shell_words.hpp"
#include "report/escape.hpp"
#include "report/findings.hpp"

namespace distinit::cli {
namespace {

constexpr std::string_view style_sheet = R"(
:root { color-scheme: light dark; --page: #fff; --ink: #1c2430; --faint: #5b6675; --rule: #d9dee5;
  --pass: #17703d; --fail: #b3261e;
  --same: #cfe3f3; --rounding: #f3b73f; --gross: #c5322a; --unmatched: #5d4a8c; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181f; --ink: #e4e8ee; --faint: #9aa5b4; --rule: #323a46;
    --pass: #6fd39a; --fail: #ff8a80; --same: #27435c; --gross: #ea5a4f; --unmatched: #a892e0; } }
body { font: 15px/1.45 system-ui, sans-serif; background: var(--page); color: var(--ink);
  max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.35rem; margin: .2rem 0 1rem; }
summary { font-size: 1.1rem; font-weight: 600; cursor: pointer; margin-top: 1.4rem; }
header p, footer, dt, th, .axis, .legend { color: var(--faint); }
header p { margin: 0; } footer { margin-top: 2rem; font-size: .85rem; }
code, .name, .verbatim { font: 13px/1.5 ui-monospace, monospace; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid var(--rule); }
th { font-weight: 400; } th, td.short { white-space: nowrap; }
.pass { color: var(--pass); } .fail { color: var(--fail); }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: .2rem 1rem; margin: .6rem 0; }
dd { margin: 0; white-space: pre-wrap; }
.map { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: 2px .6rem; margin: .6rem 0; }
.name { text-align: right; white-space: nowrap; overflow: hidden; text-overflow: ellipsis;
  line-height: 16px; }
.first { font-weight: 700; }
.strip, .axis { display: grid; grid-template-columns: repeat(var(--columns), minmax(0, 1fr));
  position: relative; }
.strip::after { content: ""; position: absolute; inset: 0; pointer-events: none;
  background: linear-gradient(90deg, var(--page) 1px, transparent 0) 0 / calc(100% / var(--columns)); }
.strip b { outline: 2px solid var(--ink); z-index: 1; pointer-events: none; }
.strip > * { grid-row: 1; } .axis { font-size: 12px; white-space: nowrap; }
.legend { font-size: 13px; } .legend span { margin-right: 1rem; white-space: nowrap; }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; }
.legend .mark { outline: 2px solid var(--ink); outline-offset: -2px; }
.same { background: var(--same); } .rounding { background: var(--rounding); }
.gross { background: var(--gross); } .unmatched { background: var(--unmatched); }
.source { margin: .3rem 0 .5rem; border: 1px solid var(--rule); overflow-x: auto; }
.source > * { display: block; white-space: pre; min-width: max-content; padding-right: .6em; }
.source > ::before { content: attr(data-line); display: inline-block; width: 3.5em;
  margin-right: 1em; text-align: right; color: var(--faint); }
.source mark { color: inherit; font-weight: 700;
  background: color-mix(in srgb, var(--rounding) 35%, transparent); }
* { print-color-adjust: exact; }
)";

struct Shade {
  std::string_view css_class;
  std::string_view meaning;
};

/// In the order of `Severity`, starting with `same`.
constexpr auto shades = std::to_array<Shade>({
    {"same", "same bits"},
    {"rounding", "drift in the last bits"},
    {"gross", "gross difference"},
    {"unmatched", "missing, or another type or shape"},
});

std::string_view css_class_for(Verdict verdict) {
  if (verdict == Verdict::not_run) return "";
  return passes(verdict) ? "pass" : "fail";
}

/// Neighbouring cells with one severity become one element, which keeps the page small.
std::string strip_of(const StepMap& map, const StepMap::Row& row) {
  const auto& columns = map.columns();
  std::string html;
  for (std::size_t begin = 0, end = 0; begin < columns.size(); begin = end) {
    while (end < columns.size() && row.cells[end] == row.cells[begin]) ++end;
    if (row.cells[begin] == Severity::absent) continue;
    const Shade& shade = shades[static_cast<std::size_t>(row.cells[begin]) - 1];
    const std::int64_t first = columns[begin].first_step;
    const std::int64_t last = columns[end - 1].last_step;
    html += fmt::format(
        R"(<i class="{}" style="grid-column:{}/{}" title="{}: {}"></i>)", shade.css_class,
        begin + 1, end + 1,
        first == last ? fmt::format("step {}", first) : fmt::format("steps {} to {}", first, last),
        shade.meaning);
  }
  return html;
}

std::string row_of(const StepMap& map, const StepMap::Row& row, bool holds_first) {
  const std::string strip = strip_of(map, row);
  if (strip.empty()) return {};
  const std::string mark =
      holds_first ? fmt::format(R"(<b style="grid-column:{}"></b>)", map.first_column() + 1) : "";
  return fmt::format(
      "<div class=\"name{0}\" title=\"{1}\"><bdi>{1}</bdi></div><div "
      "class=\"strip\">{2}{3}</div>\n",
      holds_first ? " first" : "", as_markup(row.name), strip, mark);
}

std::string axis_of(const StepMap& map) {
  const auto& columns = map.columns();
  const std::size_t stride = columns.size() <= 24 ? 1 : columns.size() <= 60 ? 5 : 10;
  std::string html = R"(<div class="name">step</div><div class="axis">)";
  for (std::size_t i = 0; i < columns.size(); i += stride) {
    html += fmt::format(R"(<span style="grid-column:{}">{}</span>)", i + 1, columns[i].first_step);
  }
  return html + "</div>\n";
}

std::string map_of(const Comparison& comparison) {
  const StepMap& map = comparison.map;
  if (map.columns().empty()) return {};
  std::string html = R"(<p class="legend">)";
  for (const Shade& shade : shades) {
    html += fmt::format(R"(<span><i class="{}"></i>{}</span> )", shade.css_class, shade.meaning);
  }
  html += fmt::format(R"(<span><i class="mark"></i>first difference</span></p>
<div class="map" style="--columns:{}">
{})",
                      map.columns().size(), axis_of(map));
  std::vector<std::size_t> order(map.rows().size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return map.rows()[i].order; });
  for (const std::size_t i : order) {
    html += row_of(map, map.rows()[i], comparison.first && i == map.first_row());
  }
  return html + row_of(map, map.overflow(), /*holds_first=*/false) + "</div>\n";
}

std::string listing_of(const SourceLine& source) {
  std::string lines;
  for (int number = source.first_line; const std::string& text : source.context) {
    lines += fmt::format(R"(<{0} data-line="{1}">{2}</{0}>)",
                         number == source.line ? "mark" : "span", number, as_markup(text));
    ++number;
  }
  return lines.empty() ? "" : fmt::format(R"(<div class="source verbatim">{}</div>)", lines);
}

std::string section_of(const Report& report, const Run& run, bool open) {
  std::string findings;
  for (const auto& [label, text, source] : findings_of(report, run)) {
    const bool verbatim = label == "Values" || label == "Last output" || label == "Relative gap";
    findings += fmt::format(
        "<dt>{}</dt><dd{}>{}</dd>\n", label, verbatim ? R"( class="verbatim")" : "",
        source == nullptr ? as_markup(text)
                          : as_markup(text.substr(0, text.rfind('\n'))) + listing_of(*source));
  }
  if (findings.empty() && !run.comparison) return {};
  const std::string against = run.comparison ? ", compared with " + report.runs.front().name : "";
  return fmt::format("<details{}><summary>{}</summary>\n<dl>\n{}</dl>\n{}</details>\n",
                     open ? " open" : "", as_markup(run.name + against), findings,
                     run.comparison ? map_of(*run.comparison) : "");
}

std::string table_of(const Report& report) {
  std::string html = "<table>\n<tr><th>Run</th><th>Result</th><th>Details</th><th>Time</th></tr>\n";
  for (const Run& run : report.runs) {
    html += fmt::format(
        "<tr><td>{}</td><td class=\"short {}\">{}</td><td>{}</td><td "
        "class=\"short\">{}</td></tr>\n",
        as_markup(run.name), css_class_for(run.verdict), result_of(report, run),
        as_markup(brief_of(run)), run.seconds ? fmt::format("{:.1f} s", *run.seconds) : "");
  }
  return html + "</table>\n";
}

}  // namespace

std::string html_report(const Report& report) {
  std::string sections;
  for (const Note& note : report.notes)
    sections += fmt::format("<p>Note: {}</p>\n", as_markup(note.text));
  const bool passed = passes(report.verdict());
  for (const Run& run : report.runs) {
    const bool open = passed ? &run == &report.runs.back() : run.verdict == report.verdict();
    sections += section_of(report, run, open);
  }
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>distinit {0}: {1}</title>
<style>{2}</style>
</head>
<body>
<header><p>distinit {0} <code>{3}</code></p>
<h1 class="{4}">{5}</h1></header>
{6}{7}<footer>distinit {8}</footer>
</body>
</html>
)",
                     report.command, words_for(report.verdict()), style_sheet,
                     as_markup(as_shell_words(report.program)), css_class_for(report.verdict()),
                     as_markup(headline_of(report)), table_of(report), sections, version());
}

}  // namespace distinit::cli
