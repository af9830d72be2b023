// The Python bindings of the collectives on arrays, and of the calls that turn one rank's error
// into an error on all ranks.

#include <fmt/ranges.h>

#include <distinit/collectives.hpp>
#include <distinit/sum.hpp>

#include "collective/channel.hpp"
#include "python/work.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace distinit::python {
namespace {

using detail::DeviceCall;
using detail::DeviceKind;
using detail::Mode;

/// Appends `detail` to a call's name. The library compares only counts, names and the types that it
/// knows. So anything else that must match, such as a shape, becomes part of the name.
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
  /// `work` must keep `array` alive already. The result goes into `work`, or into `out` if it fits.
  Rows(PendingWork& work, const Array& array, const std::string& given_name,
       std::span<std::byte> out)
      : values(array.values()), name(with_detail(given_name, array.foreign_type())) {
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
    result = work.expect_rows(array.dlpack_dtype(), shape, values.row * size_of(values.dtype), out);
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

/// Starts an operation on one array. The array is on the GPU if a CUDA stream is given, and
/// otherwise in host memory.
class ArrayCall {
 public:
  ArrayCall(const Group& group, nb::handle object, Role role, Access access, Stream stream,
            Mode mode)
      : group_(group),
        array_(work_.keep({object, role, access, memory_of(group, stream.has_value())})),
        stream_(stream),
        mode_(mode) {}

  [[nodiscard]] const Array& array() const { return array_; }

  PendingWork start(DeviceCall call, const std::string& name, detail::Result result = {}) {
    call.stream = handle_of(stream_);
    work_.set_stream(stream_);
    work_.start([&] {
      return stream_ ? detail::on_device(group_, call, name, mode_)
                     : detail::start_operation(group_, call, result, name, mode_);
    });
    return std::move(work_);
  }

  /// The result goes into new memory if `out` is None.
  PendingWork start_on_rows(DeviceKind kind, const std::string& name, nb::handle out,
                            std::span<const std::size_t> counts = {}) {
    std::span<std::byte> place;
    if (!out.is_none()) {
      const Memory memory = memory_of(group_, stream_.has_value());
      place = work_.keep({out, "the output", Access::write, memory}).bytes();
    }
    const Rows rows(work_, array_, name, place);
    DeviceCall call{.kind = kind, .values = rows.values, .counts = counts, .result = {place}};
    if (stream_ && out.is_none()) call.result = work_.device_result();
    return start(call, rows.name, rows.result);
  }

 private:
  const Group& group_;
  PendingWork work_;
  const Array& array_;
  Stream stream_;
  Mode mode_;
};

PendingWork start_broadcast(const Group& group, nb::handle object, Stream stream, int root,
                            const std::string& name, Mode mode) {
  ArrayCall call(group, object, "broadcast's array", Access::write, stream, mode);
  return call.start({.kind = DeviceKind::broadcast, .values = call.array().values(), .peer = root},
                    with_detail(name, call.array().foreign_type()));
}

PendingWork start_allreduce(const Group& group, nb::handle object, Stream stream, Op op,
                            const std::string& name, Mode mode) {
  ArrayCall call(group, object, "the array to reduce", Access::write, stream, mode);
  const detail::Values values{call.array().data(), call.array().size(), call.array().dtype()};
  return call.start({.kind = DeviceKind::allreduce, .values = values, .op = op}, name);
}

PendingWork start_allgather(const Group& group, nb::handle object, Stream stream,
                            const std::string& name, Mode mode, nb::handle out) {
  return ArrayCall(group, object, "the array to gather", Access::read, stream, mode)
      .start_on_rows(DeviceKind::allgather, name, out);
}

PendingWork start_reduce_scatter(const Group& group, nb::handle object, Stream stream,
                                 const std::string& name, Mode mode, nb::handle out) {
  ArrayCall call(group, object, "the array to sum", Access::read, stream, mode);
  static_cast<void>(call.array().dtype());  // Throws for a type that would be summed as bytes.
  return call.start_on_rows(DeviceKind::reduce_scatter_sum, name, out);
}

PendingWork start_alltoall(const Group& group, nb::handle object, Stream stream,
                           const std::vector<std::size_t>& counts, const std::string& name,
                           Mode mode, nb::handle out) {
  return ArrayCall(group, object, "alltoall's array", Access::read, stream, mode)
      .start_on_rows(DeviceKind::alltoall, name, out, counts);
}

template <DeviceKind Kind>
PendingWork start_message(const Group& group, nb::handle object, Stream stream, int peer,
                          const std::string& name, Mode mode) {
  constexpr bool is_sending = Kind == DeviceKind::send;
  ArrayCall call(group, object, is_sending ? "the array to send" : "the array to receive into",
                 is_sending ? Access::read : Access::write, stream, mode);
  return call.start({.kind = Kind, .values = call.array().values(), .peer = peer},
                    message_name(name, call.array()));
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

/// Throws on every rank if `failure`, a message, is not empty on one of them.
void share_failure(const Group& group, const std::string& failure, ErrorKind kind,
                   const std::string& name) {
  const auto rethrow = [&] {
    if (!failure.empty()) throw Error(kind, failure);
  };
  on_every_rank(group, rethrow, name);
}

/// Makes the other ranks throw `failure`, when this rank has failed on its way to a collective in
/// which they wait. It throws too, unless this rank is alone or cannot reach them.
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
  using nb::literals::operator""_a;
  nb::enum_<Op>(module, "Op")
      .value("sum", Op::sum)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("product", Op::product);
  module.def("barrier", start_barrier);
  module.def("broadcast", start_broadcast);
  module.def("allreduce", start_allreduce);
  const auto stream = nb::arg("stream").none();
  const auto out = nb::arg("out") = nb::none();
  module.def("allgather", start_allgather, "group"_a, "values"_a.none(), stream, "name"_a, "mode"_a,
             out);
  module.def("reduce_scatter_sum", start_reduce_scatter, "group"_a, "values"_a.none(), stream,
             "name"_a, "mode"_a, out);
  module.def("alltoall", start_alltoall, "group"_a, "values"_a.none(), stream, "counts"_a, "name"_a,
             "mode"_a, out);
  module.def("send", start_message<DeviceKind::send>);
  module.def("receive", start_message<DeviceKind::receive>);
  module.def("broadcast_bytes", broadcast_bytes);
  module.def("share_failure", share_failure, WithoutGil());
  module.def("fail_collective", fail_collective, WithoutGil());
  module.def("fail_collective_async", fail_collective_async);
  module.def("set_script_site",
             [](std::string_view site) { detail::script_site_of_thread() = site; });
}

}  // namespace distinit::python
