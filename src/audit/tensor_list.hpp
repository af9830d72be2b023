#pragma once

#include <cstdint>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "audit/record.hpp"

// Turns the tensors that a user passes to an audit into records. `label` is the name that the user
// gave to the call. Nothing here communicates.

namespace distinit::detail {

/// "label/tensor", or one of the two if the other is empty.
[[nodiscard]] std::string full_name(std::string_view label, std::string_view tensor);

/// An error message for the first tensor whose name is too long, whose type is unknown, or whose
/// shape has too many dimensions or does not fit its data. Empty if all tensors are valid.
[[nodiscard]] std::string problem_with(std::string_view label, std::span<const TensorView> tensors);

/// The costly parts of a record, which a rank leaves out if nobody will read them.
struct Wanted {
  bool fingerprint;
  bool statistics;
};

/// One record for each tensor, in the same order. The tensors must have passed `problem_with`.
[[nodiscard]] std::vector<Record> records_of(std::int64_t step, std::string_view label,
                                             std::span<const TensorView> tensors, Wanted wanted);

/// Equal on ranks that hold the same names, types, shapes and bits, in the same order. The records
/// must have been made with `Wanted::fingerprint`.
[[nodiscard]] Fingerprint fingerprint_of_list(std::span<const Record> records);

}  // namespace distinit::detail
