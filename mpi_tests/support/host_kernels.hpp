#pragma once

#include "device/kernels.hpp"

// Runs a launch of the GPU kernels on the CPU, one thread after another.

namespace distinit::detail::device {

inline void run_on_host(const ReduceTable& table, unsigned blocks) {
  with_reduced_type(table.dtype, [&]<class T>(T /*value*/) {
    for (unsigned block = 0; block < blocks; ++block) {
      for (unsigned thread = 0; thread < block_threads; ++thread)
        run_reduce_thread<T>(table, block, thread);
    }
  });
}

inline void run_on_host(const HashTable& table, unsigned blocks) {
  for (unsigned block = 0; block < blocks; ++block) {
    const HashTable::Row& row = row_of(table.rows, table.row_count, block);
    for (unsigned thread = 0; thread < block_threads; ++thread)
      *pointer_to<std::uint64_t>(row.sum) += run_hash_thread(table, row, block, thread);
  }
}

}  // namespace distinit::detail::device
