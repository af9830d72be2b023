#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace distinit::detail {

/// Calls `visit` with consecutive parts of `values`, each of at most `longest` elements. Transfers
/// use it to keep their MPI messages below a size limit.
template <class T>
void for_each_chunk(std::span<T> values, std::size_t longest, const auto& visit) {
  for (std::size_t done = 0; done < values.size(); done += longest)
    visit(values.subspan(done, std::min(longest, values.size() - done)));
}

}  // namespace distinit::detail
