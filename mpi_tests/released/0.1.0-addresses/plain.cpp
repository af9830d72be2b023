// Holds the functions of distinit 0.1.0 in pointers, threads and std::function, and calls them.

#include <array>
#include <distinit/distinit.hpp>
#include <functional>
#include <iostream>
#include <string>
#include <thread>

#include "is.hpp"

namespace {

using distinit::Context;
using distinit::Label;
using Action = std::function<void()>;

static_assert(is<void (*)(const Context&, Label)>(&distinit::barrier));
static_assert(is<void (*)(const Context&, const Action&, Label)>(&distinit::on_rank_zero));
static_assert(is<void (*)(const Context&, const Action&, Label)>(&distinit::on_every_rank));
static_assert(is<distinit::LeafRange (*)(const Context&, int)>(&distinit::leaves_of));
static_assert(
    is<void (*)(const Context&, std::span<int, 1>, int, Label)>(&distinit::broadcast<int, 1>));
static_assert(is<int (Context::*)() const noexcept>(&Context::rank));
static_assert(is<int (Context::*)() const noexcept>(&Context::size));
static_assert(is<MPI_Comm (Context::*)() const noexcept>(&Context::comm));
static_assert(is<void (*)()>(&distinit::dist_finalize));
static_assert(is<void (*)(distinit::LogLevel, std::string_view)>(&distinit::log));
static_assert(is<void (*)(distinit::LogHandler)>(&distinit::set_log_handler));

struct Worker {
  Context dist;
  operator Context() const { return dist; }
};

struct Text : std::string {};

void show(const Context& dist, const char* name, const auto& value) {
  if (dist.rank() == 0) std::cout << name << ": " << value << std::endl;
}

template <class T>
T sum_of(const Context& dist, T value) {
  void (*const sum)(const Context&, std::span<T>, Label) = &distinit::allreduce_sum;
  sum(dist, {&value, 1}, "sum");
  return value;
}

template <class T>
double exact_sum_of(const Context& dist, T value) {
  using Sum = double (*)(const Context&, std::span<const T>, Label);
  return static_cast<Sum>(distinit::exact_sum)(dist, {&value, 1}, "exact sum");
}

void overloaded(const Context& dist) {
  show(dist, "float", sum_of(dist, 1.5F));
  show(dist, "double", sum_of(dist, 2.5));
  show(dist, "float16", sum_of(dist, distinit::Float16{0x3C00}).bits);
  show(dist, "bfloat16", sum_of(dist, distinit::BFloat16{0x3F80}).bits);
  show(dist, "exact", exact_sum_of(dist, 0.25F) + exact_sum_of(dist, 4.0));

  const int last = dist.size() - 1;
  void (*const of_numbers)(const Context&, std::span<int>, int, Label) = distinit::broadcast;
  std::array numbers{dist.rank() + 10};
  of_numbers(dist, numbers, last, "numbers");
  show(dist, "numbers", numbers[0]);

  void (*const of_text)(const Context&, std::string&, int, Label) = &distinit::broadcast;
  std::string text(dist.rank() + 1, 'x');
  of_text(dist, text, last, "text");
  Text derived{std::string(dist.rank() + 1, 'y')};
  distinit::broadcast(dist, derived, last);
  show(dist, "texts", text + derived);
}

void not_overloaded(const Context& dist) {
  void (*const typed)(const Context&, Label) = &distinit::barrier;
  typed(dist, "typed");
  const auto deduced = &distinit::barrier;
  deduced(std::cref(dist), "deduced");
  std::thread(distinit::barrier, std::cref(dist), "in a thread").join();
  std::bind(distinit::barrier, Worker{dist}, "bound")();

  int calls = 0;
  for (const auto run : {&distinit::on_rank_zero, &distinit::on_every_rank})
    run(dist, [&] { ++calls; }, "run");
  show(dist, "calls", sum_of<double>(dist, calls));

  const std::function<distinit::LeafRange(Context, int)> leaves_of = distinit::leaves_of;
  show(dist, "leaves", leaves_of(dist, 7).size());

  Context copy(Worker{dist});
  copy = Worker{dist};
  copy = std::cref(dist);
  for (const auto member : {&Context::rank, &Context::size, &Context::local_size})
    show(dist, "member", (copy.*member)());
}

}  // namespace

int main() {
  const Context& dist = distinit::dist_init({.seed = 42, .gpus = "none"});
  overloaded(dist);
  not_overloaded(dist);
}
