// Hashes and copies the values of a model's tensors for the step driver, on the host or on the GPU.

#include "step/values.hpp"

#include <algorithm>
#include <cstring>
#include <distinit/fingerprint.hpp>

#include "device/launches.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

PackedTensors::PackedTensors(const StepTable& table, TensorIndices indices)
    : tensors(indices.begin(), indices.end()) {
  constexpr std::size_t alignment = device::CopyTable::share_bytes;
  for (const std::size_t index : indices) {
    offsets.push_back(bytes);
    bytes += (table[index].bytes + alignment - 1) / alignment * alignment;
  }
}

std::vector<ValuePlace> PackedTensors::places_from(ValuePlace start) const {
  std::vector<ValuePlace> places(offsets.size(), start);
  for (std::size_t position = 0; position < offsets.size(); ++position)
    places[position].data += offsets[position];
  return places;
}

void TensorValues::use_gpu(bool uses_gpu) {
  wait();
  gpu_ = uses_gpu ? &device::OwnGpu::of(Context(group_.job())) : nullptr;
  if (uses_gpu && !order_) {
    const device::DeviceGuard current(gpu_->dist());
    order_.emplace(*gpu_);
  }
  model_.use_gpu(uses_gpu);
}

void TensorValues::hash(TensorIndices tensors, TensorHashes& hashes) {
  hashes.by_host_.assign(tensors.size(), 0);
  hashes.is_on_gpu_.assign(tensors.size(), false);
  if (tensors.empty()) return;
  const std::size_t result_bytes = tensors.size() * sizeof(std::uint64_t);
  if (uses_gpu()) {
    reserve(hashes.on_gpu_, result_bytes, Residence::gpu);
    reserve(hashes.arrived_, result_bytes, Residence::pinned);
  }

  const std::vector<TensorAddress> values = model_.borrow_values(tensors);
  std::vector<device::Hashed> buffers;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    const auto [data, is_on_gpu] = values[position];
    if (data == nullptr) continue;
    const std::size_t bytes = table_[tensors[position]].bytes;
    if (is_on_gpu) {
      hashes.is_on_gpu_[position] = true;
      buffers.push_back({address_of(data), bytes, hashes.address_on_gpu(position)});
    } else {
      hashes.by_host_[position] =
          fingerprint(std::span(static_cast<const std::byte*>(data), bytes)).low;
    }
  }
  if (!buffers.empty()) {
    on_gpu([&](device::Driver& driver, device::Stream stream) {
      driver.zero(hashes.on_gpu_.address(), result_bytes, stream);
      launch(driver, buffers, /*subtracts=*/false, stream);
      driver.copy(hashes.arrived_.address(), hashes.on_gpu_.address(), result_bytes, stream);
    });
  }
  model_.return_values(/*were_written=*/false);
}

std::uint64_t TensorValues::hash_at(const TensorHashes& hashes, std::size_t position) {
  if (!hashes.is_on_gpu_[position]) return hashes.by_host_[position];
  wait();
  return pointer_to<const std::uint64_t>(hashes.arrived_.address())[position];
}

bool TensorValues::reserve(ValueBuffer& buffer, std::size_t bytes, Residence residence) {
  if (!uses_gpu()) residence = Residence::host;
  if (buffer.memory && buffer.bytes == bytes && buffer.residence == residence) return false;
  buffer = {.memory = nullptr, .bytes = bytes, .residence = residence};
  // An empty buffer needs an address too.
  const std::size_t room = std::max<std::size_t>(bytes, 1);
  if (residence == Residence::host) {
    const auto owner = std::make_shared<Buffer>();
    buffer.memory = {owner, owner->room_for<std::byte>(room)};
  } else if (residence == Residence::pinned) {
    const device::DeviceGuard current(gpu_->dist());
    buffer.memory = device::new_pinned_memory(*gpu_, room);
  } else {
    buffer.memory = model_.allocate(room, /*for_sum=*/false);
  }
  if (!buffer.memory) {
    fail(ErrorKind::system,
         "the GPU has no room for a copy of {} bytes of the model's state; free some of its memory",
         bytes);
  }
  return true;
}

void TensorValues::read(TensorIndices tensors, std::span<const ValuePlace> places) {
  copy(tensors, places, Direction::read);
}

void TensorValues::write(TensorIndices tensors, std::span<const ValuePlace> places) {
  copy(tensors, places, Direction::write);
}

void TensorValues::on_gpu(const std::function<void(device::Driver&, device::Stream)>& queue_work) {
  void* const stream = model_.cuda_stream();
  const device::DeviceGuard current(gpu_->dist());
  has_queued_work_ = true;
  order_.value().queue(stream, [&] { queue_work(gpu_->driver(), stream); });
}

void TensorValues::wait() {
  if (!std::exchange(has_queued_work_, false)) return;
  const device::DeviceGuard current(gpu_->dist());
  order_.value().last().wait();
}

void TensorValues::copy(TensorIndices tensors, std::span<const ValuePlace> places,
                        Direction direction) {
  if (tensors.empty()) return;
  const std::vector<TensorAddress> values = model_.borrow_values(tensors);
  std::vector<device::Copy> by_kernel;
  // These have one end on the GPU, and the other in ordinary host memory.
  std::vector<device::Copy> by_driver;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    const auto [data, is_on_gpu] = values[position];
    if (data == nullptr) continue;
    const ValuePlace& place = places[position];
    void* const to = direction == Direction::read ? place.data : data;
    const void* const from = direction == Direction::read ? data : place.data;
    const std::size_t bytes = table_[tensors[position]].bytes;
    if (is_on_gpu || place.residence == Residence::gpu) {
      (is_on_gpu && place.residence != Residence::host ? by_kernel : by_driver)
          .push_back({address_of(to), address_of(from), bytes, place.condition});
    } else if (direction == Direction::read || std::memcmp(to, from, bytes) != 0) {
      // A tensor that nobody has changed is not written, since its memory may be read-only.
      std::memcpy(to, from, bytes);
    }
  }
  if (!by_kernel.empty() || !by_driver.empty()) {
    on_gpu([&](device::Driver& driver, device::Stream stream) {
      launch(driver, by_kernel, stream);
      for (const device::Copy& one : by_driver) driver.copy(one.to, one.from, one.bytes, stream);
    });
  }
  if (!by_driver.empty()) wait();
  model_.return_values(/*were_written=*/direction == Direction::write);
}

}  // namespace distinit::detail
