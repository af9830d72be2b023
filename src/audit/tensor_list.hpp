#pragma once

#include <cstdint>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "audit/record.hpp"

// Turns the tensors that a user passes to an audit into records. `list` is the name that the user
// gave to the call. Nothing here communicates.

namespace distinit::detail {

/// "list/tensor", or one of the two if the other is empty.
[[nodiscard]] std::string full_name(std::string_view list, std::string_view tensor);

/// Why the list cannot be audited; empty if it can.
[[nodiscard]] std::string problem_with(std::string_view list, std::span<const TensorView> tensors);

/// The costly parts of a record, which a rank leaves out if nobody will read them.
struct Wanted {
  bool fingerprint;
  bool statistics;
};

[[nodiscard]] std::vector<Record> records_of(std::int64_t step, std::string_view list,
                                             std::span<const TensorView> tensors, Wanted wanted);

/// Equal on ranks that hold the same names, types, shapes and bits.
[[nodiscard]] Fingerprint fingerprint_of_list(std::span<const Record> records);

}  // namespace distinit::detail
