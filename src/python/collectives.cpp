// The operations on arrays in host memory, and the sharing of one rank's error.

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <distinit/collectives.hpp>
#include <distinit/sum.hpp>

#include "collective/channel.hpp"
#include "python/work.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace distinit::python {
namespace {

using detail::Mode;

/// The core compares types that it knows, counts and names. The rest of what must match goes in the
/// name.
std::string with_detail(const std::string& name, const std::string& detail) {
  return fmt::format("{}{}{}", name, name.empty() || detail.empty() ? "" : ", ", detail);
}

std::string message_name(const std::string& name, const Array& array) {
  const std::vector<std::size_t> shape = array.shape();
  return with_detail(with_detail(name, array.foreign_type()),
                     shape.size() > 1 ? fmt::format("shape [{}]", fmt::join(shape, ", ")) : "");
}

/// The arguments of an operation that divides or joins arrays along their first dimension.
struct Rows {
  /// `work` keeps `array`, and gets the result.
  Rows(PendingWork& work, const Array& array, const std::string& own_name)
      : values(array.values()), name(with_detail(own_name, array.foreign_type())) {
    std::vector<std::size_t> shape = array.shape();
    const std::size_t length = shape.empty() ? 1 : shape.front();
    if (!shape.empty()) shape.erase(shape.begin());

    values.row = array.dlpack_dtype().bits * array.dlpack_dtype().lanes / 8 / size_of(values.dtype);
    for (const std::size_t extent : shape) values.row *= extent;
    // Empty rows travel as one zero each, so that the result has the right length.
    if (values.row == 0)
      values = {work.zeros(length * size_of(values.dtype)), length, values.dtype};
    if (!shape.empty())
      name = with_detail(name, fmt::format("shape [*, {}]", fmt::join(shape, ", ")));
    result = work.expect_rows(array.dlpack_dtype(), shape, values.row * size_of(values.dtype));
  }

  detail::Values values;
  std::string name;
  detail::Result result;
};

PendingWork start_barrier(const Group& group, const std::string& name, Mode mode) {
  PendingWork work;
  work.start([&] { return detail::barrier(group, name, mode); });
  return work;
}

PendingWork start_broadcast(const Group& group, nb::handle object, int root,
                            const std::string& name, Mode mode) {
  PendingWork work;
  const Array& array = work.keep({object, "broadcast's array", Access::write});
  const std::string full_name = with_detail(name, array.foreign_type());
  work.start([&] { return detail::broadcast(group, array.values(), root, full_name, mode); });
  return work;
}

PendingWork start_allreduce(const Group& group, nb::handle object, Op op, const std::string& name,
                            Mode mode) {
  PendingWork work;
  const Array& array = work.keep({object, "the array to reduce", Access::write});
  const detail::Values values{array.data(), array.size(), array.dtype()};
  work.start([&] { return detail::allreduce(group, values, op, name, mode); });
  return work;
}

PendingWork start_allgather(const Group& group, nb::handle object, const std::string& name,
                            Mode mode) {
  PendingWork work;
  const Rows rows(work, work.keep({object, "the array to gather", Access::read}), name);
  work.start([&] { return detail::allgather(group, rows.values, rows.result, rows.name, mode); });
  return work;
}

PendingWork start_reduce_scatter(const Group& group, nb::handle object, const std::string& name,
                                 Mode mode) {
  PendingWork work;
  const Array& array = work.keep({object, "the array to sum", Access::read});
  static_cast<void>(array.dtype());  // Throws for a type that would be summed as bytes.
  const Rows rows(work, array, name);
  work.start(
      [&] { return detail::reduce_scatter_sum(group, rows.values, rows.result, rows.name, mode); });
  return work;
}

PendingWork start_alltoall(const Group& group, nb::handle object,
                           const std::vector<std::size_t>& counts, const std::string& name,
                           Mode mode) {
  PendingWork work;
  const Rows rows(work, work.keep({object, "alltoall's array", Access::read}), name);
  work.start(
      [&] { return detail::alltoall(group, rows.values, counts, rows.result, rows.name, mode); });
  return work;
}

template <bool IsSending>
PendingWork start_message(const Group& group, nb::handle object, int peer, const std::string& name,
                          Mode mode) {
  PendingWork work;
  const Array& array = IsSending ? work.keep({object, "the array to send", Access::read})
                                 : work.keep({object, "the array to receive into", Access::write});
  const std::string full_name = message_name(name, array);
  const auto operation = IsSending ? detail::send : detail::receive;
  work.start([&] { return operation(group, array.values(), peer, full_name, mode); });
  return work;
}

nb::bytes broadcast_bytes(const Group& group, const nb::bytes& bytes, int root,
                          const std::string& name) {
  std::string text(bytes.c_str(), bytes.size());
  {
    const GilReleased released;
    broadcast(group, text, root, name);
  }
  return nb::bytes(text.data(), text.size());
}

/// Throws on every rank if any has a `failure`.
void share_failure(const Group& group, const std::string& failure, ErrorKind kind,
                   const std::string& name) {
  const auto rethrow = [&] {
    if (!failure.empty()) throw Error(kind, failure);
  };
  on_every_rank(group, rethrow, name);
}

/// For a rank that fails on its way to a collective, where the others wait. Returns if it is alone,
/// or cannot reach them.
void fail_collective(const Group& group, const std::string& failure, ErrorKind kind) {
  if (group.size() == 1 || detail::is_child_process()) return;
  try {
    if (!detail::channel_of(group).progress().has_failed()) share_failure(group, failure, kind, "");
  } catch (const detail::RefusedCall&) {  // NOLINT(bugprone-empty-catch): its own error stands.
  }
}

/// Takes the place of a collective that this rank could not start, and fails it on every rank. It
/// does not wait, since the others may start theirs only after they have heard from this rank.
PendingWork fail_collective_async(const Group& group, const std::string& failure, ErrorKind kind) {
  const std::string text = detail::without_own_name(failure);
  const detail::Call call{.kind = "a collective", .failure = text, .failure_kind = kind};
  PendingWork work;
  work.start([&] {
    return detail::Channel::start(
        group, call, Mode::async,
        [](detail::Channel& channel, const detail::Call& kept) { return channel.open(kept); });
  });
  return work;
}

}  // namespace

void bind_collectives(nb::module_& module) {
  nb::enum_<Op>(module, "Op")
      .value("sum", Op::sum)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("product", Op::product);
  module.def("barrier", start_barrier);
  module.def("broadcast", start_broadcast);
  module.def("allreduce", start_allreduce);
  module.def("allgather", start_allgather);
  module.def("reduce_scatter_sum", start_reduce_scatter);
  module.def("alltoall", start_alltoall);
  module.def("send", start_message</*IsSending=*/true>);
  module.def("receive", start_message</*IsSending=*/false>);
  module.def("broadcast_bytes", broadcast_bytes);
  module.def("share_failure", share_failure, WithoutGil());
  module.def("fail_collective", fail_collective, WithoutGil());
  module.def("fail_collective_async", fail_collective_async);
}

}  // namespace distinit::python
