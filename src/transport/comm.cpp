#include "transport/comm.hpp"

#include <algorithm>
#include <numeric>

#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

/// Texts of known lengths, end to end, as MPI's vector collectives take them.
struct Packed {
  explicit Packed(std::vector<int> text_lengths)
      : lengths(std::move(text_lengths)), offsets(lengths.size()) {
    std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
    if (!lengths.empty()) bytes.resize(offsets.back() + lengths.back());
  }

  [[nodiscard]] std::vector<std::string> texts() const {
    std::vector<std::string> all(lengths.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = bytes.substr(offsets[i], lengths[i]);
    return all;
  }

  std::vector<int> lengths;
  std::vector<int> offsets;
  std::string bytes;
};

/// Attaches an MPI attribute whose delete function sets `comm.was_freed`.
Comm noticing_free(Comm comm) {
  using Flag = std::shared_ptr<std::atomic<bool>>;
  static const int key = [] {
    const auto on_free = [](MPI_Comm /*comm*/, int /*key*/, void* value, void* /*state*/) {
      const std::unique_ptr<Flag> flag(static_cast<Flag*>(value));
      **flag = true;
      return int{MPI_SUCCESS};
    };
    int made = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &made, nullptr);
    return made;
  }();
  if (comm.handle == MPI_COMM_NULL) return comm;
  comm.was_freed = std::make_shared<std::atomic<bool>>(false);
  MPI_Comm_set_attr(comm.handle, key, new Flag(comm.was_freed));
  return comm;
}

/// Calls `make` to derive a communicator from `parent`. A failure is returned instead of going to
/// the parent's error handler, which would usually abort the job.
std::optional<Comm> made_from(MPI_Comm parent, const auto& make) {
  const InMpiCall in_mpi;
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(parent, &handler);
  MPI_Comm_set_errhandler(parent, MPI_ERRORS_RETURN);
  MPI_Comm part = MPI_COMM_NULL;
  const bool is_made = make(&part) == MPI_SUCCESS;
  MPI_Comm_set_errhandler(parent, handler);
  if (is_made && part != MPI_COMM_NULL) MPI_Comm_set_errhandler(part, handler);
  MPI_Errhandler_free(&handler);
  return is_made ? std::optional(noticing_free(Comm::of(part))) : std::nullopt;
}

}  // namespace

Comm Comm::of(MPI_Comm handle) {
  Comm comm{handle};
  if (handle == MPI_COMM_NULL) return comm;
  MPI_Comm_rank(handle, &comm.rank);
  MPI_Comm_size(handle, &comm.size);
  return comm;
}

std::optional<Comm> Comm::split(int color, int key) const {
  return made_from(handle,
                   [&](MPI_Comm* part) { return MPI_Comm_split(handle, color, key, part); });
}

std::optional<Comm> Comm::subset(std::span<const int> ranks, int tag) const {
  return made_from(handle, [&](MPI_Comm* part) {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    MPI_Comm_group(handle, &all);
    MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen);
    const int status = MPI_Comm_create_group(handle, chosen, tag, part);
    MPI_Group_free(&chosen);
    MPI_Group_free(&all);
    return status;
  });
}

void Comm::free() {
  if (is_valid()) MPI_Comm_free(&handle);
}

void Comm::broadcast(std::string& text) const {
  auto length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, /*root=*/0, handle);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_BYTE, /*root=*/0, handle);
}

std::vector<std::string> Comm::all_gather(std::string_view text) const {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(size);
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, handle);
  Packed all(std::move(lengths));
  MPI_Allgatherv(text.data(), length, MPI_BYTE, all.bytes.data(), all.lengths.data(),
                 all.offsets.data(), MPI_BYTE, handle);
  return all.texts();
}

std::vector<std::string> Comm::gather(std::string_view text) const {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(rank == 0 ? size : 0);
  MPI_Gather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, /*root=*/0, handle);
  Packed all(std::move(lengths));
  MPI_Gatherv(text.data(), length, MPI_BYTE, all.bytes.data(), all.lengths.data(),
              all.offsets.data(), MPI_BYTE, /*root=*/0, handle);
  return all.texts();
}

std::string Comm::scatter(const std::vector<std::string>& texts) const {
  std::vector<int> lengths(texts.size());
  std::ranges::transform(texts, lengths.begin(),
                         [](const std::string& text) { return static_cast<int>(text.size()); });
  Packed all(std::move(lengths));
  for (std::size_t i = 0; i < texts.size(); ++i)
    std::ranges::copy(texts[i], &all.bytes[all.offsets[i]]);

  int length = 0;
  MPI_Scatter(all.lengths.data(), 1, MPI_INT, &length, 1, MPI_INT, /*root=*/0, handle);
  std::string own(length, '\0');
  MPI_Scatterv(all.bytes.data(), all.lengths.data(), all.offsets.data(), MPI_BYTE, own.data(),
               length, MPI_BYTE, /*root=*/0, handle);
  return own;
}

}  // namespace distinit::detail
