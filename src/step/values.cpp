// Hashes and copies the values of a model's tensors for the step driver, on the host or on the GPU.

#include "step/values.hpp"

#include <cstring>
#include <distinit/fingerprint.hpp>
#include <optional>

#include "device/gpu.hpp"
#include "device/launches.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

void TensorValues::use_gpu(bool uses_gpu) {
  uses_gpu_ = uses_gpu;
  model_.use_gpu(uses_gpu);
}

std::vector<std::uint64_t> TensorValues::hashes_of(TensorIndices tensors) {
  std::vector<std::uint64_t> hashes(tensors.size());
  if (tensors.empty()) return hashes;
  const std::vector<TensorAddress> values = model_.borrow_values(tensors);
  std::vector<std::size_t> positions_on_gpu;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    const auto [data, is_on_gpu] = values[position];
    if (data == nullptr) continue;
    if (is_on_gpu) {
      positions_on_gpu.push_back(position);
      continue;
    }
    const std::span bytes(static_cast<const std::byte*>(data), table_[tensors[position]].bytes);
    hashes[position] = fingerprint(bytes).low;
  }

  if (!positions_on_gpu.empty()) {
    std::vector<std::uint64_t> results(positions_on_gpu.size());
    const std::size_t result_bytes = results.size() * sizeof(std::uint64_t);
    const std::shared_ptr<void> sums = model_.allocate(result_bytes, /*for_sum=*/false);
    std::vector<device::Hashed> buffers;
    buffers.reserve(positions_on_gpu.size());
    for (const std::size_t position : positions_on_gpu) {
      buffers.push_back({address_of(values[position].data), table_[tensors[position]].bytes,
                         address_of(sums.get()) + buffers.size() * sizeof(std::uint64_t)});
    }
    void* const stream = model_.cuda_stream();
    const Context dist(group_.job());
    const device::DeviceGuard current(dist);
    device::Driver& driver = device::OwnGpu::of(dist).driver();
    driver.zero(address_of(sums.get()), result_bytes, stream);
    launch(driver, buffers, /*subtracts=*/false, stream);
    driver.copy(address_of(results.data()), address_of(sums.get()), result_bytes, stream);
    driver.synchronize(stream);
    for (std::size_t i = 0; i < results.size(); ++i) hashes[positions_on_gpu[i]] = results[i];
  }
  model_.return_values(/*were_written=*/false);
  return hashes;
}

void TensorValues::reserve(ValueCopy& copy, std::size_t tensor, bool stays_on_device) {
  const std::size_t bytes = table_[tensor].bytes;
  const bool is_on_gpu = stays_on_device && uses_gpu_ && table_[tensor].is_on_gpu;
  if (copy.memory && copy.bytes == bytes && copy.is_on_gpu == is_on_gpu) return;
  copy = {};
  if (is_on_gpu) {
    copy = {.memory = model_.allocate(bytes, /*for_sum=*/false), .bytes = bytes, .is_on_gpu = true};
  } else {
    const auto buffer = std::make_shared<Buffer>();
    copy = {
        .memory = {buffer, buffer->room_for<std::byte>(bytes)}, .bytes = bytes, .is_on_gpu = false};
  }
}

void TensorValues::read(TensorIndices tensors, std::span<const TensorAddress> places) {
  copy(tensors, places, Direction::read);
}

void TensorValues::write(TensorIndices tensors, std::span<const TensorAddress> places) {
  copy(tensors, places, Direction::write);
}

std::vector<std::byte> TensorValues::read_packed(TensorIndices tensors) {
  std::vector<std::byte> bytes(packed_size(tensors));
  read(tensors, places_in(bytes.data(), tensors));
  return bytes;
}

void TensorValues::write_packed(TensorIndices tensors, std::span<std::byte> bytes) {
  write(tensors, places_in(bytes.data(), tensors));
}

std::size_t TensorValues::packed_size(TensorIndices tensors) const {
  std::size_t bytes = 0;
  for (const std::size_t index : tensors) bytes += table_[index].bytes;
  return bytes;
}

void TensorValues::copy(TensorIndices tensors, std::span<const TensorAddress> places,
                        Direction direction) {
  if (tensors.empty()) return;
  const std::vector<TensorAddress> values = model_.borrow_values(tensors);
  void* const stream = uses_gpu_ ? model_.cuda_stream() : nullptr;
  const Context dist(group_.job());
  std::optional<device::DeviceGuard> current;
  if (uses_gpu_) current.emplace(dist);

  bool must_wait = false;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    if (values[position].data == nullptr) continue;
    const std::size_t bytes = table_[tensors[position]].bytes;
    const TensorAddress to = direction == Direction::read ? places[position] : values[position];
    const TensorAddress from = direction == Direction::read ? values[position] : places[position];
    if (to.is_on_gpu || from.is_on_gpu) {
      device::OwnGpu::of(dist).driver().copy(address_of(to.data), address_of(from.data), bytes,
                                             stream);
      must_wait |= to.is_on_gpu != from.is_on_gpu;
    } else {
      std::memcpy(to.data, from.data, bytes);
    }
  }
  if (must_wait) device::OwnGpu::of(dist).driver().synchronize(stream);
  model_.return_values(/*were_written=*/direction == Direction::write);
}

std::vector<TensorAddress> TensorValues::places_in(std::byte* bytes, TensorIndices tensors) const {
  std::vector<TensorAddress> places;
  places.reserve(tensors.size());
  for (const std::size_t index : tensors) {
    places.push_back({.data = bytes, .is_on_gpu = false});
    bytes += table_[index].bytes;
  }
  return places;
}

}  // namespace distinit::detail
