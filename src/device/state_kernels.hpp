#pragma once

#include <cstddef>
#include <cstdint>

#include "device/kernels.hpp"

// The code that one thread runs in the two kernels that look after a model's state: one copies
// tensors, and one updates running statistics. Their tables work as those of kernels.hpp do.

namespace distinit::detail::device {

// ---- Copying

/// Makes a copy depend on a hash that the GPU has computed, so that the host need not read it.
struct IfChanged {
  /// The address of the hash. With 0, the copy is always made.
  Address hash = 0;
  /// The copy is made unless the hash equals the one at this address. With 0, it is compared with
  /// `earlier_hash`.
  Address earlier = 0;
  std::uint64_t earlier_hash = 0;
};

/// The argument of one launch. Its buffers lie in device memory or in pinned host memory.
struct CopyTable {
  static constexpr int max_rows = 256;
  /// The bytes that a thread copies in one iteration.
  static constexpr std::size_t share_bytes = 16;

  struct Row {
    Address to;
    Address from;
    std::uint64_t bytes;
    IfChanged condition;
    std::uint32_t first_block;
  };

  Row rows[max_rows];
  int row_count;
};

DISTINIT_HOST_DEVICE inline void run_copy_thread(const CopyTable& table, unsigned block,
                                                 unsigned thread) {
  using Words = Pack<std::uint64_t, 2>;
  const CopyTable::Row& row = row_of(table.rows, table.row_count, block);
  if (const IfChanged& test = row.condition; test.hash != 0) {
    const std::uint64_t earlier =
        test.earlier != 0 ? *pointer_to<const std::uint64_t>(test.earlier) : test.earlier_hash;
    if (*pointer_to<const std::uint64_t>(test.hash) == earlier) return;
  }
  const bool is_aligned = (row.to | row.from) % sizeof(Words) == 0;
  std::size_t at =
      (std::size_t{block - row.first_block} * iterations_per_thread * block_threads + thread) *
      sizeof(Words);
  for (unsigned n = 0; n < iterations_per_thread; ++n, at += block_threads * sizeof(Words)) {
    if (is_aligned && at + sizeof(Words) <= row.bytes) {
      *pointer_to<Words>(row.to + at) = *pointer_to<const Words>(row.from + at);
      continue;
    }
    for (std::size_t byte = at; byte < at + sizeof(Words) && byte < row.bytes; ++byte)
      *pointer_to<std::uint8_t>(row.to + byte) = *pointer_to<const std::uint8_t>(row.from + byte);
  }
}

// ---- Updating running statistics

/// One micro-batch's part in an update.
struct UpdateTerm {
  /// Where the micro-batch's record lies, in bytes from the first record.
  std::uint64_t offset;
  /// The share of the micro-batch's change that remains after the later micro-batches.
  double weight;
};

/// Adds to one tensor the weighted differences between its recorded values and its own.
struct Update {
  Address values;
  /// The tensor's place in the first record.
  Address recorded;
  /// An array of `UpdateTerm`, in the order of the micro-batches.
  Address terms;
  std::uint64_t term_count;
  std::uint64_t elements;
};

/// The CPU calls this too, so that both give the same bits.
template <class T>
DISTINIT_HOST_DEVICE inline void update_element(const Update& update, std::size_t index) {
  const auto value_at = [index](Address start) {
    const T value = pointer_to<const T>(start)[index];
    if constexpr (Summable<T>) {
      return static_cast<double>(widened(value));
    } else {
      return static_cast<double>(value);
    }
  };
  const double at_start = value_at(update.values);
  double total = at_start;
  for (std::size_t number = 0; number < update.term_count; ++number) {
    const UpdateTerm& term = pointer_to<const UpdateTerm>(update.terms)[number];
    const double value = value_at(update.recorded + term.offset);
    // An infinity that stays the same has not changed.
    total += (value == at_start ? 0 : value - at_start) * term.weight;
  }
  if constexpr (Summable<T>) {
    pointer_to<T>(update.values)[index] = narrowed<T>(static_cast<Wide<T>>(total));
  } else {
    pointer_to<T>(update.values)[index] = static_cast<T>(total);
  }
}

/// The argument of one launch, in which a thread updates one element.
struct UpdateTable {
  static constexpr int max_rows = 256;

  struct Row {
    Update update;
    std::uint32_t first_block;
  };

  Row rows[max_rows];
  int row_count;
  /// Never boolean.
  DType dtype;
};

template <class T>
DISTINIT_HOST_DEVICE inline void run_update_thread(const UpdateTable& table, unsigned block,
                                                   unsigned thread) {
  const UpdateTable::Row& row = row_of(table.rows, table.row_count, block);
  const std::size_t index = std::size_t{block - row.first_block} * block_threads + thread;
  if (index < row.update.elements) update_element<T>(row.update, index);
}

}  // namespace distinit::detail::device
