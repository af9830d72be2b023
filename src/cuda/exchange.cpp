#include "cuda/exchange.hpp"

#include <algorithm>

#include "collective/job.hpp"
#include "cuda/chain.hpp"
#include "cuda/device.hpp"
#include "cuda/status.hpp"

namespace distinit::detail::cuda {
namespace {

/// Pieces are dealt out in runs of this many elements, so that parts start on whole vectors.
constexpr std::size_t grain = vector_bytes / sizeof(Float16);

std::size_t grains_in(std::size_t length) { return (length + grain - 1) / grain; }

struct Scratch {
  DeviceBuffer buffer;
  std::size_t bytes = 0;
};

/// Transfers that must make progress together. Those between two ranks keep their order.
class NcclGroup {
 public:
  void send(const std::byte* data, std::size_t bytes, int peer) {
    if (bytes > 0) sends_.push_back({data, bytes, peer});
  }

  void receive(std::byte* data, std::size_t bytes, int peer) {
    if (bytes > 0) receives_.push_back({data, bytes, peer});
  }

  void queue(NcclComm& world, cudaStream_t stream) const {
    if (sends_.empty() && receives_.empty()) return;
    // NCCL launches from a thread of its own, whose per-thread stream is not the caller's. The
    // legacy stream keeps order with both.
    if (stream == cudaStreamPerThread) stream = cudaStreamLegacy;
    check(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t refusal = ncclSuccess;
    const auto note = [&](ncclResult_t result) {
      if (result != ncclSuccess && result != ncclInProgress) refusal = result;
    };
    for (const auto& [data, bytes, peer] : sends_) {
      note(ncclSend(data, bytes, ncclUint8, peer, world.handle(), stream));
    }
    for (const auto& [data, bytes, peer] : receives_) {
      note(ncclRecv(data, bytes, ncclUint8, peer, world.handle(), stream));
    }
    // Even after a refusal: within an open group, NCCL would put off the abort.
    note(ncclGroupEnd());
    world.wait_queued(refusal, "an NCCL transfer");
  }

 private:
  template <class Byte>
  struct Message {
    Byte* data;
    std::size_t bytes;
    int peer;
  };

  std::vector<Message<const std::byte>> sends_;
  std::vector<Message<std::byte>> receives_;
};

}  // namespace

struct Exchange::Piece {
  /// This rank's, each from the start of the part that it holds.
  std::vector<const std::byte*> partials;
  std::byte* total;
  std::size_t length;
  cudaStream_t stream;
  /// The stage's inputs lie here, one slot each.
  std::byte* slots;
  std::size_t slot_bytes = 0;

  [[nodiscard]] std::size_t begin(Part part) const {
    return std::min(length, part.begin(grains_in(length)) * grain);
  }
  [[nodiscard]] std::size_t size(Part part) const {
    return std::min(length, part.end(grains_in(length)) * grain) - begin(part);
  }
  [[nodiscard]] std::byte* slot(std::size_t input) const { return slots + input * slot_bytes; }
};

Exchange::Exchange(NcclComm& world, DType dtype, int leaves)
    : world_(world),
      dtype_(dtype),
      wide_size_(size_of(wide_type(dtype))),
      stages_(make_schedule(leaves, world.context().size(), world.rank(),
                            channel_of(world.context()).roster().host_of)) {}

/// Never falls as `length` grows, unlike the part itself, so a short last piece fits too.
std::size_t Exchange::slot_bytes(const Stage& stage, std::size_t length) const {
  const Part share{.from = 0, .to = stage.owned.to - stage.owned.from};
  return (share.size(grains_in(length)) + 1) * grain * wide_size_;
}

void Exchange::reserve(std::size_t elements) {
  const std::size_t length = std::min(elements, piece_elements());
  std::size_t bytes = grains_in(length) * grain * wide_size_;
  for (const Stage& stage : stages_) bytes += stage.inputs.size() * slot_bytes(stage, length);
  auto& scratch = world_.context().job().attachments.get<Scratch>();
  if (bytes <= scratch.bytes) return;
  scratch = {};
  scratch = {DeviceBuffer(bytes), bytes};
}

std::byte* Exchange::staging() const {
  return world_.context().job().attachments.get<Scratch>().buffer.data();
}

void Exchange::run(std::vector<const std::byte*> partials, std::byte* total, std::size_t length,
                   cudaStream_t stream) {
  std::byte* const slots = staging() + grains_in(length) * grain * wide_size_;
  Piece piece{std::move(partials), total, length, stream, slots};
  for (const Stage& stage : stages_) {
    piece.slot_bytes = slot_bytes(stage, length);
    move_partials(stage, piece);
    add_partials(stage, piece);
    piece.slots = piece.slot(stage.inputs.size());
  }
  for (std::size_t i = stages_.size(); i > 0; --i) move_totals(stages_[i - 1], piece);
}

void Exchange::move_partials(const Stage& stage, const Piece& piece) {
  const auto source = [&](const Transfer& transfer, int i) {
    return piece.partials.at(i) +
           (piece.begin(transfer.part) - piece.begin(stage.held)) * wide_size_;
  };
  NcclGroup group;
  for (const Transfer& send : stage.sends) {
    for (int i = 0; i < send.input_count && send.peer != world_.rank(); ++i) {
      group.send(source(send, i), piece.size(send.part) * wide_size_, send.peer);
    }
  }
  for (const Transfer& receive : stage.receives) {
    const std::size_t bytes = piece.size(receive.part) * wide_size_;
    const std::size_t offset = (piece.begin(receive.part) - piece.begin(stage.owned)) * wide_size_;
    for (int i = 0; i < receive.input_count; ++i) {
      std::byte* const place = piece.slot(receive.first_input + i) + offset;
      if (receive.peer == world_.rank()) {
        queue_copy(world_.context(), place, source(receive, i), bytes, piece.stream);
      } else {
        group.receive(place, bytes, receive.peer);
      }
    }
  }
  group.queue(world_, piece.stream);
}

/// Each sum replaces its lowest input, but the last of all is rounded into the total.
void Exchange::add_partials(const Stage& stage, Piece& piece) const {
  std::vector<std::byte*> stack;
  for (const Addition& addition : stage.additions) {
    for (std::size_t i = 0; i < addition.merges.size(); ++i) {
      const std::size_t input = addition.first_input + i;
      stack.push_back(piece.slot(input));
      const bool is_total = &stage == &stages_.back() && input + 1 == stage.inputs.size();
      const int merges = addition.merges[i];
      if (merges == 0 && !is_total) continue;

      Chain chain{.partial_count = merges,
                  .last = stack.back(),
                  .last_type = wide_type(dtype_),
                  .result_type = is_total ? dtype_ : wide_type(dtype_),
                  .elements = piece.size(stage.owned)};
      std::copy_n(stack.end() - 1 - merges, merges, chain.partials);
      stack.resize(stack.size() - merges);
      chain.result =
          is_total ? piece.total + piece.begin(stage.owned) * size_of(dtype_) : stack.back();
      check(launch_chain(chain, piece.stream), "the kernel that adds");
    }
  }
  piece.partials.assign(stack.begin(), stack.end());
}

void Exchange::move_totals(const Stage& stage, const Piece& piece) {
  const std::size_t size = size_of(dtype_);
  NcclGroup group;
  for (const Transfer& back : stage.receives) {
    if (back.peer == world_.rank()) continue;
    group.send(piece.total + piece.begin(back.part) * size, piece.size(back.part) * size,
               back.peer);
  }
  for (const Transfer& back : stage.sends) {
    if (back.peer == world_.rank()) continue;
    group.receive(piece.total + piece.begin(back.part) * size, piece.size(back.part) * size,
                  back.peer);
  }
  group.queue(world_, piece.stream);
}

}  // namespace distinit::detail::cuda
