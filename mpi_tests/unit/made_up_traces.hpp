#pragma once

#include <sstream>

#include "audit/trace_writer.hpp"
#include "support/checking.hpp"
#include "support/scratch.hpp"
#include "trace/compare.hpp"

// Traces for the tests of reading, comparing and reporting.

namespace distinit::test {

using cli::Severity;
using detail::Record;

// A trace as format 1 was first written. Every later release must read it.
inline constexpr std::string_view format_1_header =
    R"({"type":"header","format":1,"seed":"42","ranks":3,"layout":"2+1","hosts":["a","b"],)"
    R"("options":{"deterministic":"on","trace":"x"},"groups":[{"ranks":"0-2","threads":{"intra_op":1},)"
    R"("hardware":{"cpu":"EPYC"},"libraries":{"MPI":"4"},"variables":{"OMP_NUM_THREADS":"1"}}]})";
inline constexpr std::string_view format_1_records =
    R"({"type":"tensor","step":0,"call":0,"leaf":3,"rank":1,"name":"loss","dtype":"float32","shape":[2],"fingerprint":"4533ce61c4655ba3c3e077b25dd1d769","min":1,"max":2,"mean":1.5,"mean_abs":1.5,"weighted":-0.06888370707594033}
{"type":"tensor","step":0,"call":1,"name":"w","dtype":"float32","shape":[2],"fingerprint":"4533ce61c4655ba3c3e077b25dd1d769","min":1,"max":2,"mean":1.5,"mean_abs":1.5,"weighted":-0.06888370707594033}
{"type":"end","records":2}
)";

template <class T = float>
Record record_at(std::int64_t step, const std::string& name, int leaf = Record::everywhere,
                 const std::vector<T>& values = {1, 2}) {
  return {.step = step,
          .leaf = leaf,
          .rank = leaf == Record::everywhere ? leaf : 1,
          .name = name,
          .dtype = dtype_of<T>(),
          .shape = {std::ssize(values)},
          .fingerprint = fingerprint(values),
          .statistics = detail::statistics_of(dtype_of<T>(), std::as_bytes(std::span(values)))};
}

inline std::string trace_text(const std::vector<Record>& records) {
  const ScratchFolder folder;
  detail::TraceWriter writer(folder.path());
  writer.add_line(format_1_header);
  for (const Record& record : records) {
    if (record.leaf != Record::everywhere) {
      writer.queue_leaf_records(packed_record(record));
      continue;
    }
    writer.add_leaf_records_up_to(record.step);
    writer.add_replicated(record);
  }
  writer.finish(/*is_whole=*/true);
  return read_file(folder.path("trace.jsonl"));
}

inline std::string plain_trace(int steps) {
  std::vector<Record> records;
  for (int step = 0; step < steps; ++step)
    records.insert(records.end(), {record_at(step, "loss", 3), record_at(step, "w")});
  return trace_text(records);
}

inline std::string with_replaced(std::string text, std::string_view old_part,
                                 std::string_view new_part) {
  for (auto at = text.find(old_part); at != std::string::npos;
       at = text.find(old_part, at + new_part.size())) {
    text.replace(at, old_part.size(), new_part);
  }
  return text;
}

inline cli::TraceReader reader_of(const std::string& text) {
  return {std::make_unique<std::istringstream>(text), "t"};
}

inline cli::Comparison compare_texts(const std::string& first, const std::string& second) {
  cli::TraceReader expected = reader_of(first);
  cli::TraceReader found = reader_of(second);
  return cli::compare_traces(expected, found);
}

inline Outcome diff_texts(const std::string& first, const std::string& second,
                          const Words& flags = {"--json"}) {
  const ScratchFolder folder;
  return run(Words{product_program("distinit"), "diff", folder.write("a", first),
                   folder.write("b", second)} +
             flags);
}

}  // namespace distinit::test
