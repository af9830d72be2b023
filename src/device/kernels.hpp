#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/op.hpp>

#include "reduce/address.hpp"
#include "reduce/arithmetic.hpp"
#include "support/mix.hpp"

// The code that one thread of each GPU kernel runs: one kernel reduces, and one hashes. A launch
// takes a table in which each row is a separate buffer, so that one launch serves many tensors. The
// tests run the same code on the CPU. The tables use plain arrays, since a kernel cannot call the
// members of std::array.

#ifdef __CUDA_ARCH__
#define DISTINIT_UNROLLED _Pragma("unroll")
#else
#define DISTINIT_UNROLLED
#endif

namespace distinit::detail::device {

inline constexpr unsigned block_threads = 256;
/// Each thread repeats its work this often, so that the search for its row costs little.
inline constexpr unsigned iterations_per_thread = 4;

/// The row that `block` works on: the last row whose first block is not greater.
template <class Row>
DISTINIT_HOST_DEVICE inline const Row& row_of(const Row* rows, int count, unsigned block) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (rows[middle].first_block <= block ? low : high) = middle;
  }
  return rows[low];
}

// ---- Reducing

/// The argument of one launch. Each row reduces several inputs of the table's type with a stack
/// program: for each input it pushes the value, and then combines the top two values `merges`
/// times.
struct ReduceTable {
  static constexpr int max_rows = 256;
  static constexpr int max_inputs = 1024;
  /// The depth of a thread's stack when it loads vectors, and when it loads single elements.
  static constexpr int vector_depth = 5;
  static constexpr int scalar_depth = 11;

  struct Row {
    /// The result may overwrite any input of the same type.
    Address result;
    std::uint64_t elements;
    std::uint32_t first_block;
    std::uint16_t first_input;
    std::uint16_t input_count;
    /// "Narrow" is the table's own type, as opposed to that in which it is added.
    bool is_result_narrow;
    /// Every address is aligned for vectors, and the program is shallow enough.
    bool takes_vectors;
    /// Each input after the first is merged at once, so the program needs no stack.
    bool is_chain;
  };
  /// What the stack program does with one input.
  struct Step {
    std::uint8_t merges : 7;
    std::uint8_t is_narrow : 1;
  };

  Row rows[max_rows];
  /// Address 0 means that all values are zero.
  Address inputs[max_inputs];
  Step steps[max_inputs];
  int row_count;
  /// Never boolean.
  DType dtype;
  Op op;
};

/// The number of elements in a vector, which is 16 bytes of wide floats. Integers use no vectors:
/// their buffers are rarely large, and unpacking small integers would take too many registers.
template <class T>
inline constexpr int lanes_of = !Summable<T>     ? 1
                                : sizeof(T) == 8 ? 2
                                                 : 4;

template <class T, int Lanes>
struct alignas(sizeof(T) * Lanes) Pack {
  T values[Lanes];
};

/// A stack whose top is always at index 0. Every index is then a compile-time constant, so the
/// values stay in registers.
template <class T, int Lanes, int Depth>
class RegisterStack {
 public:
  [[nodiscard]] DISTINIT_HOST_DEVICE const Pack<T, Lanes>& top() const { return levels_[0]; }

  /// Pushes `pack`, and then combines the top two values `merges` times.
  DISTINIT_HOST_DEVICE void take(const Pack<T, Lanes>& pack, int merges, Op op) {
    if (merges == 0) {
      DISTINIT_UNROLLED
      for (int level = Depth - 1; level > 0; --level) levels_[level] = levels_[level - 1];
      levels_[0] = pack;
      return;
    }
    // The first merge needs no push, which saves most of the moves between registers.
    combine_with_top(pack, op);
    if constexpr (Depth > 1) {
      while (--merges > 0) {
        combine_with_top(levels_[1], op);
        DISTINIT_UNROLLED
        for (int level = 1; level + 1 < Depth; ++level) levels_[level] = levels_[level + 1];
      }
    }
  }

 private:
  DISTINIT_HOST_DEVICE void combine_with_top(const Pack<T, Lanes>& pack, Op op) {
    if (op == Op::sum) {
      combine_with_top<Op::sum>(pack);
    } else if (op == Op::product) {
      combine_with_top<Op::product>(pack);
    } else if (op == Op::min) {
      combine_with_top<Op::min>(pack);
    } else {
      combine_with_top<Op::max>(pack);
    }
  }

  template <Op Kind>
  DISTINIT_HOST_DEVICE void combine_with_top(const Pack<T, Lanes>& pack) {
    DISTINIT_UNROLLED
    for (int i = 0; i < Lanes; ++i)
      levels_[0].values[i] = combined<Kind>(levels_[0].values[i], pack.values[i]);
  }

  Pack<T, Lanes> levels_[Depth] = {};
};

/// An input as it lies in memory. It is widened only when it is used, so that a thread need not
/// wait for one load before it starts the next.
template <class T, int Lanes>
class LoadedPack {
 public:
  DISTINIT_HOST_DEVICE void load(Address input, bool is_narrow, std::size_t first) {
    if (input == 0) return;
    if (widens && is_narrow) {
      narrow_ = *pointer_to<const Pack<T, Lanes>>(input + first * sizeof(T));
    } else {
      wide_ = *pointer_to<const Pack<Wide<T>, Lanes>>(input + first * sizeof(Wide<T>));
    }
  }

  [[nodiscard]] DISTINIT_HOST_DEVICE Pack<Wide<T>, Lanes> wide(bool is_narrow) const {
    Pack<Wide<T>, Lanes> pack = wide_;
    if constexpr (widens) {
      if (!is_narrow) return pack;
      DISTINIT_UNROLLED
      for (int i = 0; i < Lanes; ++i) pack.values[i] = widened(narrow_.values[i]);
    }
    return pack;
  }

 private:
  static constexpr bool widens = sizeof(T) < sizeof(Wide<T>);

  Pack<T, Lanes> narrow_{};
  Pack<Wide<T>, Lanes> wide_{};
};

template <class T, int Lanes>
DISTINIT_HOST_DEVICE inline void store_pack(const Pack<Wide<T>, Lanes>& wide, Address result,
                                            std::size_t first) {
  Pack<T, Lanes> pack;
  DISTINIT_UNROLLED
  for (int i = 0; i < Lanes; ++i) {
    if constexpr (Summable<T>) {
      pack.values[i] = narrowed<T>(wide.values[i]);
    } else {
      pack.values[i] = wide.values[i];
    }
  }
  *pointer_to<Pack<T, Lanes>>(result + first * sizeof(T)) = pack;
}

/// How a thread arranges its work so that many loads are in flight together. It loads from `loads`
/// inputs at a time, and from each it takes `iterations` vectors that lie one block apart.
struct Shape {
  int lanes;
  int depth;
  int loads;
  int iterations;
};

template <class T, Shape Work>
DISTINIT_HOST_DEVICE inline void reduce_packs(const ReduceTable& table, const ReduceTable::Row& row,
                                              std::size_t first) {
  constexpr std::size_t stride = std::size_t{block_threads} * Work.lanes;
  RegisterStack<Wide<T>, Work.lanes, Work.depth> stacks[Work.iterations];
  const int end = row.first_input + row.input_count;
  for (int next = row.first_input; next < end; next += Work.loads) {
    LoadedPack<T, Work.lanes> loaded[Work.loads * Work.iterations];
    DISTINIT_UNROLLED
    for (int i = 0; i < Work.loads * Work.iterations; ++i) {
      const int input = next + i / Work.iterations;
      if (input < end)
        loaded[i].load(table.inputs[input], table.steps[input].is_narrow,
                       first + i % Work.iterations * stride);
    }
    DISTINIT_UNROLLED
    for (int i = 0; i < Work.loads * Work.iterations; ++i) {
      const int input = next + i / Work.iterations;
      if (input >= end) break;
      const ReduceTable::Step step = table.steps[input];
      stacks[i % Work.iterations].take(loaded[i].wide(step.is_narrow), step.merges, table.op);
    }
  }
  DISTINIT_UNROLLED
  for (int n = 0; n < Work.iterations; ++n) {
    if (row.is_result_narrow) {
      store_pack<T, Work.lanes>(stacks[n].top(), row.result, first + n * stride);
    } else {
      store_pack<Wide<T>, Work.lanes>(stacks[n].top(), row.result, first + n * stride);
    }
  }
}

template <class T>
DISTINIT_HOST_DEVICE inline void run_reduce_thread(const ReduceTable& table, unsigned block,
                                                   unsigned thread) {
  constexpr int vector_lanes = lanes_of<T>;
  constexpr Shape chain{
      .lanes = vector_lanes, .depth = 1, .loads = 1, .iterations = iterations_per_thread};
  constexpr Shape tree{
      .lanes = vector_lanes, .depth = ReduceTable::vector_depth, .loads = 4, .iterations = 1};
  constexpr Shape scalar{
      .lanes = 1, .depth = ReduceTable::scalar_depth, .loads = 1, .iterations = 1};

  const ReduceTable::Row& row = row_of(table.rows, table.row_count, block);
  const std::size_t lanes = row.takes_vectors ? vector_lanes : 1;
  const std::size_t block_elements = lanes * iterations_per_thread * block_threads;
  const std::size_t start = (block - row.first_block) * block_elements;
  std::size_t first = start + thread * lanes;
  if (row.takes_vectors && row.is_chain && start + block_elements <= row.elements)
    return reduce_packs<T, chain>(table, row, first);

  for (unsigned n = 0; n < iterations_per_thread && first < row.elements; ++n) {
    if (row.takes_vectors && first + lanes <= row.elements) {
      reduce_packs<T, tree>(table, row, first);
    } else {
      for (std::size_t i = first; i < first + lanes && i < row.elements; ++i)
        reduce_packs<T, scalar>(table, row, i);
    }
    first += block_threads * lanes;
  }
}

// ---- Hashing

/// The argument of one launch. A buffer's hash is a sum over its words, so that threads may add
/// their shares in any order. It does not depend on the buffer's address, and is never stored.
struct HashTable {
  static constexpr int max_rows = 120;
  /// The bytes that a thread hashes in one iteration.
  static constexpr std::size_t share_bytes = 64;

  struct Row {
    Address values;
    std::uint64_t bytes;
    /// The 64-bit number to which the hash is added, or from which it is subtracted.
    Address sum;
    /// The bits of a word that belong to the exponents of its floats, or 0 for a row that is not
    /// searched for NaNs and infinities.
    std::uint64_t exponent_bits;
    std::uint32_t first_block;
  };

  Row rows[max_rows];
  /// A 64-bit number that becomes 1 if a row has a NaN or an infinity.
  Address has_non_finite;
  int row_count;
  bool subtracts;
};

/// What a thread adds to its row's sum.
DISTINIT_HOST_DEVICE inline std::uint64_t run_hash_thread(const HashTable& table,
                                                          const HashTable::Row& row, unsigned block,
                                                          unsigned thread) {
  using Words = Pack<std::uint64_t, 2>;
  constexpr std::size_t loads = HashTable::share_bytes / sizeof(Words) * iterations_per_thread;
  // If an exponent has all bits set, adding its lowest bit carries into the sign's place.
  const std::uint64_t lowest_bits = row.exponent_bits & ~(row.exponent_bits << 1U);
  std::uint64_t carries = 0;
  const auto term = [&](std::uint64_t word, std::uint64_t place) {
    carries |= (word & row.exponent_bits) + lowest_bits;
    return mixed(word + (place + 1) * 0x9E3779B97F4A7C15U);
  };
  std::uint64_t hash = 0;
  std::size_t at =
      (std::size_t{block - row.first_block} * loads * block_threads + thread) * sizeof(Words);
  for (std::size_t i = 0; i < loads && at < row.bytes; ++i, at += block_threads * sizeof(Words)) {
    if (row.values % sizeof(Words) == 0 && at + sizeof(Words) <= row.bytes) {
      const Words words = *pointer_to<const Words>(row.values + at);
      hash += term(words.values[0], at) + term(words.values[1], at + 8);
    } else {
      for (std::size_t start = at; start < at + sizeof(Words) && start < row.bytes; start += 8) {
        std::uint64_t word = 0;
        for (std::size_t byte = 0; byte < 8 && start + byte < row.bytes; ++byte)
          word |= std::uint64_t{*pointer_to<const std::uint8_t>(row.values + start + byte)}
                  << (8 * byte);
        hash += term(word, start);
      }
    }
  }
  if ((carries & ~row.exponent_bits) != 0) *pointer_to<std::uint64_t>(table.has_non_finite) = 1;
  return table.subtracts ? 0 - hash : hash;
}

}  // namespace distinit::detail::device
