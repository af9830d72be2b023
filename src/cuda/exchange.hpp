#pragma once

#include <cstddef>
#include <distinit/dtype.hpp>
#include <vector>

#include "cuda/nccl_comm.hpp"
#include "reduce/schedule.hpp"
#include "support/hidden.hpp"

namespace distinit::detail::cuda {

/// Runs the sum's schedule over NCCL, a piece at a time. All exchanges share one scratch buffer,
/// so each sum must have left the GPU before the next begins.
class Exchange {
 public:
  /// Of a piece's partial sums. It bounds the scratch buffer, and hides the cost of an NCCL group.
  static constexpr std::size_t piece_bytes = std::size_t{16} << 20U;

  /// `world` holds every rank of the job.
  Exchange(NcclComm& world, DType dtype, int leaves);

  [[nodiscard]] std::size_t piece_elements() const { return piece_bytes / wide_size_; }

  /// Makes room for the pieces of a sum of `elements`.
  void reserve(std::size_t elements);

  /// Room for one piece in the wide type, for the caller's own use.
  [[nodiscard]] std::byte* staging() const;

  /// Queues the sum of one piece. `partials` are this rank's subtrees, in the wide type; `total`
  /// may be one of them. For `guarded` work.
  DISTINIT_HIDDEN void run(std::vector<const std::byte*> partials, std::byte* total,
                           std::size_t length, cudaStream_t stream);

 private:
  struct Piece;

  [[nodiscard]] std::size_t slot_bytes(const Stage& stage, std::size_t length) const;
  void move_partials(const Stage& stage, const Piece& piece);
  void add_partials(const Stage& stage, Piece& piece) const;
  void move_totals(const Stage& stage, const Piece& piece);

  NcclComm& world_;
  DType dtype_;
  std::size_t wide_size_;
  std::vector<Stage> stages_;
};

}  // namespace distinit::detail::cuda
