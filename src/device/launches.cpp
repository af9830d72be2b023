#include "device/launches.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

namespace distinit::detail::device {
namespace {

/// `inputs` make up one subtree. Returns the index of the first input in that subtree's right
/// child.
std::size_t middle_of(std::span<const Partial> inputs) {
  const int first = inputs.front().leaves.first;
  const auto size = static_cast<unsigned>(inputs.back().leaves.last - first);
  const int middle = first + static_cast<int>(std::bit_floor(size - 1));
  const auto starts_before = [&](const Partial& input) { return input.leaves.first < middle; };
  return std::ranges::partition_point(inputs, starts_before) - inputs.begin();
}

/// The depth of the stack that `inputs` need if the deeper child is always evaluated first. That is
/// at most 1 + log2 of their number, even for a long chain.
int depth_of(std::span<const Partial> inputs) {
  if (inputs.size() == 1) return 1;
  const std::size_t middle = middle_of(inputs);
  const int left = depth_of(inputs.first(middle));
  const int right = depth_of(inputs.subspan(middle));
  return left == right ? left + 1 : std::max(left, right);
}

/// Appends the stack program for `inputs` to the table, at index `next`. It may swap the two
/// children of a node, which changes no bit because each operation is commutative.
void write_program(std::span<const Partial> inputs, ReduceTable& table, int& next) {
  if (inputs.size() == 1) {
    table.inputs[next] = inputs.front().address;
    table.steps[next++] = {.merges = 0, .is_narrow = inputs.front().is_narrow};
    return;
  }
  std::span<const Partial> first = inputs.first(middle_of(inputs));
  std::span<const Partial> second = inputs.subspan(first.size());
  if (depth_of(second) > depth_of(first)) std::swap(first, second);
  write_program(first, table, next);
  write_program(second, table, next);
  ++table.steps[next - 1].merges;
}

std::size_t lanes_for(DType dtype) {
  return with_reduced_type(dtype, []<class T>(T /*value*/) { return lanes_of<T>; });
}

bool takes_vectors(const Merge& merge) {
  const auto is_aligned = [&](const Partial& partial) {
    return partial.address % (lanes_for(merge.dtype) * partial.element_bytes(merge.dtype)) == 0;
  };
  return is_aligned(merge.result) && std::ranges::all_of(merge.inputs, is_aligned) &&
         depth_of(merge.inputs) <= ReduceTable::vector_depth;
}

unsigned blocks_for(std::size_t size, std::size_t size_per_iteration) {
  const std::size_t block = size_per_iteration * iterations_per_thread * block_threads;
  return static_cast<unsigned>((size + block - 1) / block);
}

std::uint64_t exponent_bits_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return 0x7C00'7C00'7C00'7C00U;
    case DType::bfloat16:
      return 0x7F80'7F80'7F80'7F80U;
    case DType::float32:
      return 0x7F80'0000'7F80'0000U;
    case DType::float64:
      return 0x7FF0'0000'0000'0000U;
    default:
      return 0;
  }
}

/// Launches `table` as often as it takes to give each job a row. `fill_row` sets all of a row but
/// its first block, and returns the number of its blocks.
template <class Table, class Job>
void launch_rows(Driver& driver, Table& table, std::span<const Job> jobs, Stream stream,
                 const auto& fill_row) {
  while (!jobs.empty()) {
    table.row_count = 0;
    unsigned blocks = 0;
    for (; !jobs.empty() && table.row_count < Table::max_rows; jobs = jobs.subspan(1)) {
      typename Table::Row& row = table.rows[table.row_count];
      const unsigned own_blocks = fill_row(jobs.front(), row);
      row.first_block = std::exchange(blocks, blocks + own_blocks);
      if (own_blocks > 0) ++table.row_count;
    }
    if (blocks > 0) driver.launch(table, blocks, stream);
  }
}

}  // namespace

void launch(Driver& driver, std::span<const Merge> merges, Stream stream) {
  const auto table = std::make_unique<ReduceTable>();
  int inputs = 0;
  unsigned blocks = 0;
  const auto flush = [&] {
    if (blocks > 0) driver.launch(*table, blocks, stream);
    table->row_count = inputs = 0;
    blocks = 0;
  };
  for (const Merge& merge : merges) {
    if (merge.elements == 0) continue;
    const bool is_boolean = merge.dtype == DType::boolean;
    const DType dtype = is_boolean ? DType::uint8 : merge.dtype;
    const Op op = is_boolean ? op_for_booleans(merge.op) : merge.op;
    if (table->row_count == ReduceTable::max_rows || table->dtype != dtype || table->op != op ||
        inputs + std::ssize(merge.inputs) > ReduceTable::max_inputs)
      flush();
    table->dtype = dtype;
    table->op = op;
    const ReduceTable::Row& row = table->rows[table->row_count++] = {
        .result = merge.result.address,
        .elements = merge.elements,
        .first_block = blocks,
        .first_input = static_cast<std::uint16_t>(inputs),
        .input_count = static_cast<std::uint16_t>(merge.inputs.size()),
        .is_result_narrow = merge.result.is_narrow,
        .takes_vectors = takes_vectors(merge),
        // A depth of 2 is the running result and one new input.
        .is_chain = depth_of(merge.inputs) <= 2};
    write_program(merge.inputs, *table, inputs);
    blocks += blocks_for(merge.elements, row.takes_vectors ? lanes_for(dtype) : 1);
  }
  flush();
}

void launch(Driver& driver, std::span<const Hashed> buffers, bool subtracts, Stream stream,
            Address has_non_finite) {
  HashTable table{
      .rows = {}, .has_non_finite = has_non_finite, .row_count = 0, .subtracts = subtracts};
  launch_rows(driver, table, buffers, stream, [](const Hashed& buffer, HashTable::Row& row) {
    row = {buffer.values, buffer.bytes, buffer.sum, exponent_bits_of(buffer.searched_as), 0};
    return blocks_for(buffer.bytes, HashTable::share_bytes);
  });
}

void launch(Driver& driver, std::span<const Copy> copies, Stream stream) {
  const auto table = std::make_unique<CopyTable>();
  launch_rows(driver, *table, copies, stream, [](const Copy& copy, CopyTable::Row& row) {
    row = {copy.to, copy.from, copy.bytes, copy.condition, 0};
    return blocks_for(copy.bytes, CopyTable::share_bytes);
  });
}

void launch(Driver& driver, DType dtype, std::span<const Update> updates, Stream stream) {
  const auto table = std::make_unique<UpdateTable>();
  table->dtype = dtype == DType::boolean ? DType::uint8 : dtype;
  launch_rows(driver, *table, updates, stream, [](const Update& update, UpdateTable::Row& row) {
    row.update = update;
    return static_cast<unsigned>((update.elements + block_threads - 1) / block_threads);
  });
}

}  // namespace distinit::detail::device
