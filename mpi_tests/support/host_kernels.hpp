#pragma once

#include "device/kernels.hpp"
#include "device/state_kernels.hpp"

// Runs a launch of the GPU kernels on the CPU, one thread after another.

namespace distinit::detail::device {

void for_each_thread(unsigned blocks, const auto& run_thread) {
  for (unsigned block = 0; block < blocks; ++block) {
    for (unsigned thread = 0; thread < block_threads; ++thread) run_thread(block, thread);
  }
}

inline void run_on_host(const ReduceTable& table, unsigned blocks) {
  with_reduced_type(table.dtype, [&]<class T>(T /*value*/) {
    for_each_thread(blocks, [&](unsigned block, unsigned thread) {
      run_reduce_thread<T>(table, block, thread);
    });
  });
}

inline void run_on_host(const HashTable& table, unsigned blocks) {
  for_each_thread(blocks, [&](unsigned block, unsigned thread) {
    const HashTable::Row& row = row_of(table.rows, table.row_count, block);
    *pointer_to<std::uint64_t>(row.sum) += run_hash_thread(table, row, block, thread);
  });
}

inline void run_on_host(const CopyTable& table, unsigned blocks) {
  for_each_thread(blocks,
                  [&](unsigned block, unsigned thread) { run_copy_thread(table, block, thread); });
}

inline void run_on_host(const UpdateTable& table, unsigned blocks) {
  with_reduced_type(table.dtype, [&]<class T>(T /*value*/) {
    for_each_thread(blocks, [&](unsigned block, unsigned thread) {
      run_update_thread<T>(table, block, thread);
    });
  });
}

}  // namespace distinit::detail::device
