// plain [options | comm | flags [FLAG...]]: uses the C++ API of distinit 0.1.0.
// The first argument picks the overload of dist_init(). Nothing printed depends on the machine.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <distinit/distinit.hpp>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

using distinit::BFloat16;
using distinit::Context;
using distinit::ErrorKind;
using distinit::Float16;
using distinit::RandomStream;

constexpr int leaves = 7;

/// Rank 0 prints one line, with each rank's text if they differ.
void show(const Context& dist, const std::string& name, const std::string& text) {
  constexpr int width = 256;
  std::string mine = text;
  mine.resize(width);
  std::string all(width * dist.size(), '\0');
  MPI_Gather(mine.data(), width, MPI_CHAR, all.data(), width, MPI_CHAR, 0, dist.comm());
  if (dist.rank() != 0) return;
  std::vector<std::string> texts;
  for (int rank = 0; rank < dist.size(); ++rank) texts.emplace_back(&all[rank * width]);
  if (std::ranges::count(texts, text) == dist.size()) texts.resize(1);
  std::cout << name << ':';
  for (const std::string& each : texts) std::cout << " [" << each << ']';
  std::cout << std::endl;
}

template <class... Numbers>
std::string words(Numbers... numbers) {
  std::string text;
  ((text += (text.empty() ? "" : " ") + std::to_string(numbers)), ...);
  return text;
}

template <class Range>
std::string hash(const Range& values) {
  return distinit::fingerprint(values).hex();
}

int size_of(MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  return size;
}

void context(Context& dist) {
  show(dist, "rank", words(dist.rank(), dist.size()));
  show(dist, "local", words(dist.local_rank(), dist.local_size()));
  show(dist, "node", words(dist.node_rank(), dist.node_count()));
  show(dist, "cross", words(dist.cross_rank(), dist.cross_size()));
  show(dist, "seeds", words(dist.master_seed(), dist.seed()));
  show(dist, "threads", words(dist.intra_op_threads(), dist.inter_op_threads()));
  show(dist, "communicators",
       words(size_of(dist.comm()), size_of(dist.local_comm()), size_of(dist.cross_comm())));

  const std::string& host = dist.host();
  const std::vector<int>& cpus = dist.cpus();
  const std::vector<distinit::Gpu>& gpus = dist.gpus();
  [[maybe_unused]] const std::vector<std::string>& warnings = dist.warnings();
  const std::string version = distinit::version();
  show(dist, "machine", words(!host.empty(), !cpus.empty(), gpus.size(), !version.empty()));

  const distinit::Options& options = dist.options();
  show(dist, "options",
       words(*options.seed, *options.deterministic, options.collective_timeout->count(),
             options.gpu_overflow == distinit::GpuOverflow::share));
  show(dist, "second init", words(&distinit::dist_init() == &dist));
}

struct Worker {
  Context dist;
  operator const Context&() const { return dist; }
};

template <class Handle>
void pass_on(Handle dist) {
  distinit::barrier(dist);
  distinit::TreeSum<double> sum(dist, leaves, 1);
  for (const int leaf : distinit::leaves_of(dist, leaves)) sum.add(leaf, std::array{leaf + 0.5});
  std::array<double, 1> total{};
  sum.finish(total);
  distinit::allreduce_sum(dist, total);
  distinit::broadcast(dist, std::span(total));
  distinit::on_rank_zero(dist, [] {});
  distinit::Audit audit(dist);
  const distinit::Sampler sampler(dist, {.samples = 10, .batch_size = 5});
  show(dist, "passed on",
       words(distinit::exact_sum(dist, total), RandomStream(dist, "handle")(),
             sampler.sample_at(0, 0)));
}

void copies(Context& dist) {
  Context copy = dist;
  std::vector<Context> several(2, copy);
  copy = several.back();
  pass_on(copy);
  pass_on(std::ref(dist));
  pass_on(std::cref(dist));
  pass_on(Worker{dist});

  std::uint64_t seed = 0;
  std::thread([&](Context& same) { seed = same.seed(); }, std::ref(dist)).join();
  show(dist, "in a thread", words(seed));
}

void collectives(const Context& dist) {
  const int last = dist.size() - 1;
  distinit::barrier(dist);
  distinit::barrier(dist, "named");
  distinit::barrier(dist, std::string("named by a string"));
  distinit::barrier(dist, {});

  std::vector<std::int32_t> numbers(5, dist.rank() + 10);
  distinit::broadcast(dist, std::span(numbers), last, "numbers");
  struct Pair {
    int first, second;
  } pair{dist.rank() + 1, dist.rank() + 2};
  distinit::broadcast(dist, std::span<Pair, 1>(&pair, 1));
  std::string text(dist.rank() + 1, 'x');
  distinit::broadcast(dist, text, last);
  show(dist, "broadcast", words(numbers[4], pair.first, pair.second) + " " + text);

  int calls = 0;
  distinit::on_rank_zero(dist, [&] { calls += 1; });
  distinit::on_every_rank(dist, [&] { calls += 10; }, "everywhere");
  show(dist, "calls", words(calls));
}

template <class T>
std::vector<T> draw(RandomStream stream, std::size_t count) {
  std::vector<T> values(count);
  if constexpr (std::floating_point<T>) {
    stream.fill(values, distinit::Normal<T>());
  } else {
    // These bits are finite numbers of either sign in both 16-bit types.
    for (T& value : values) value = T{static_cast<std::uint16_t>((stream() & 0x8FFF) | 0x3000)};
  }
  return values;
}

template <distinit::Summable T>
void sums(const Context& dist) {
  const std::string type(distinit::name_of(distinit::dtype_of<T>()));
  const RandomStream stream(dist, type);

  for (const std::size_t count : {std::size_t{33}, std::size_t{70'001}}) {
    distinit::TreeSum<T> sum(dist, leaves, count);
    std::vector<T> total(count);
    for (const int leaf : sum.my_leaves()) sum.add(leaf, total);
    sum.reset();
    for (const int leaf : sum.my_leaves()) sum.add(leaf, draw<T>(stream.for_leaf(0, leaf), count));
    sum.finish(total);
    show(dist, "tree of " + words(count) + " " + type, hash(total));

    std::vector<T> values = draw<T>(stream.for_rank(dist.rank()), count);
    distinit::allreduce_sum(dist, values);
    distinit::allreduce_sum(dist, {values.data(), count / 2}, "the first half");
    show(dist, "allreduce of " + words(count) + " " + type, hash(values));
  }

  distinit::TreeSum<T> braced{dist, leaves, 9, "braced"};
  distinit::TreeSum<T> moved = std::move(braced);
  for (const int leaf : moved.my_leaves()) {
    const std::vector<T> values = draw<T>(stream.for_leaf(1, leaf), 20);
    moved.add(leaf, {values.data(), 9});
  }
  std::array<T, 9> total{};
  moved.finish({total.data(), total.size()});
  show(dist, "braced " + type, hash(total));

  const std::vector<std::size_t> sizes{5, 0, 300};
  const auto list = std::make_unique<distinit::TreeSum<T>>(dist, leaves, sizes, "list");
  std::vector<T> bias(5), weight(300);
  for (int step = 2; step < 4; ++step) {
    for (const int leaf : list->my_leaves()) {
      bias = draw<T>(stream.for_leaf(step, leaf).for_seed(1), 5);
      weight = draw<T>(stream.for_leaf(step, leaf).for_seed(2), 300);
      if (leaf % 2 == 0) {
        list->add(leaf, std::vector<std::span<const T>>{bias, {}, weight});
      } else {
        list->add(leaf, std::array<std::span<const T>, 3>{{{}, {}, weight}});
      }
    }
    list->finish(std::vector<std::span<T>>{bias, {}, weight});
  }
  show(dist, "list of " + type, hash(bias) + " " + hash(weight));
}

void exact_sums(const Context& dist) {
  const distinit::LeafRange mine = distinit::leaves_of(dist, leaves);
  show(dist, "leaves", words(mine.front(), mine.size(), distinit::leaves_of(dist, 2).size()));

  const std::array<double, leaves> terms{1e30, 1, -1e30, 0.25, 1e-30, 3, -1e-30};
  std::vector<double> doubles;
  std::vector<float> floats;
  for (const int leaf : mine) {
    doubles.push_back(terms[leaf]);
    floats.push_back(static_cast<float>(terms[leaf]));
  }
  const double of_doubles = distinit::exact_sum(dist, doubles);
  const double of_floats = distinit::exact_sum(dist, floats, "floats");
  const double of_one = distinit::exact_sum(dist, {&of_doubles, 1});
  show(dist, "exact sums", words(of_doubles, of_floats, of_one));
}

template <class Distribution>
std::string hash_of_draws(RandomStream stream, const Distribution& distribution) {
  std::vector<typename Distribution::value_type> values(100);
  stream.fill(values, distribution);
  values.push_back(stream.peek(3, distribution));
  values.push_back(stream.draw(distribution));
  return hash(values);
}

void streams(const Context& dist) {
  RandomStream stream(dist, "draws");
  show(dist, "uniform", hash_of_draws(stream, distinit::Uniform()));
  show(dist, "uniform double", hash_of_draws(stream, distinit::Uniform(-1.0, 2.0)));
  show(dist, "integers", hash_of_draws(stream, distinit::UniformInt(-5, 1000)));
  show(dist, "normal", hash_of_draws(stream, distinit::Normal(0.0F, 0.02F)));
  show(dist, "truncated", hash_of_draws(stream, distinit::TruncatedNormal(0.0F, 0.02F)));
  show(dist, "bounded", hash_of_draws(stream, distinit::TruncatedNormal(0.0, 1.0, -0.5, 3.0)));
  show(dist, "bernoulli", hash_of_draws(stream, distinit::Bernoulli(0.9)));
  show(dist, "children",
       words(stream.for_leaf(1, 2)(), stream.for_sample(1, 2)(), stream.for_seed(3)(),
             stream.for_rank(dist.rank())(), RandomStream(7, "draws")()));

  static_assert(std::uniform_random_bit_generator<RandomStream>);
  std::vector<int> order(50);
  std::iota(order.begin(), order.end(), 0);
  stream.seek(100);
  stream.discard(5);
  stream.shuffle(order);
  show(dist, "shuffle", hash(order) + " " + words(stream.position()));

  const distinit::Sampler sampler(dist, {.samples = 100, .batch_size = 32, .leaves = leaves});
  const distinit::Sampler in_order(
      7, {.samples = 9, .batch_size = 4, .leaves = 2, .shuffle = false, .purpose = "validation"});
  show(dist, "sampler",
       words(sampler.steps_per_epoch(), sampler.epoch_of(9), sampler.batch_size(3),
             sampler.sample_at(2, 17), in_order.samples(1, 1).front()) +
           " " + hash(sampler.samples(5, 2)));
}

void training(const Context& dist) {
  distinit::Audit audit(dist);
  distinit::Audit copy = audit;
  const distinit::Sampler sampler(dist, {.samples = 40, .batch_size = 12, .leaves = 4});
  distinit::TreeSum<float> sum(dist, 4, 24);
  std::vector<float> weights(24), gradient(24);
  RandomStream(dist, "weights").fill(weights, distinit::Normal(0.0F, 0.02F));

  for (int step = 0; step < 3; ++step) {
    for (const int leaf : sum.my_leaves()) {
      RandomStream(dist, "noise").for_leaf(step, leaf).fill(gradient, distinit::Normal());
      sum.add(leaf, gradient);
      audit.record(step, "samples", leaf, sampler.samples(step, leaf));
      copy.record(step, "leaf", leaf, std::vector{distinit::view_of("gradient", gradient)});
    }
    sum.finish(gradient);
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= 0.125F * gradient[i];
    audit.replicated(step, "gradient", gradient);

    const std::vector<Float16> halves = draw<Float16>(RandomStream(dist, "halves"), 6);
    const std::int32_t count = step + 1;
    const std::vector<distinit::TensorView> state{distinit::view_of("weights", weights, {4, 6}),
                                                  distinit::view_of("halves", halves),
                                                  {.name = "count",
                                                   .dtype = distinit::DType::int32,
                                                   .shape = {},
                                                   .data = std::as_bytes(std::span(&count, 1))}};
    copy.replicated(step, "model", state);
    show(dist, "step " + words(step), distinit::fingerprint(state).hex());
  }

  const distinit::Fingerprint print = distinit::fingerprint(std::as_bytes(std::span(weights)));
  show(dist, "weights",
       words(print.high, print.low, print == distinit::fingerprint(weights),
             distinit::size_of(distinit::DType::bfloat16)));
}

std::string kind_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const distinit::Error& error) {
    const std::runtime_error& base = error;
    if (std::string(base.what()).empty()) return "no message";
    switch (error.kind()) {
      case ErrorKind::input:
        return "input";
      case ErrorKind::system:
        return "system";
      case ErrorKind::mismatch:
        return "mismatch";
      case ErrorKind::divergence:
        return "divergence";
      case ErrorKind::timeout:
        return "timeout";
      case ErrorKind::rank_left:
        return "rank_left";
      default:
        return "another kind";
    }
  }
  return "no error";
}

void errors(const Context& dist) {
  std::vector<float> values(3, static_cast<float>(dist.rank()));
  distinit::TreeSum<float> sum(dist, leaves, 3);
  show(dist, "a leaf out of range", kind_of([&] { sum.add(leaves, values); }));
  show(dist, "a missing leaf", kind_of([&] { sum.finish(values); }));
  show(dist, "a bad probability", kind_of([] { distinit::Bernoulli{2}; }));
  show(dist, "an exception on rank 0",
       kind_of([&] { distinit::on_rank_zero(dist, [] { throw std::runtime_error("no"); }); }));
  show(dist, "an error on the last rank", kind_of([&] {
         distinit::on_every_rank(dist, [&] {
           if (dist.rank() == dist.size() - 1) throw distinit::Error(ErrorKind::input, "no");
         });
       }));
  // These two would leave a mark in the trace.
  if (dist.options().trace) return;
  show(dist, "ranks that differ",
       kind_of([&] { distinit::Audit(dist).replicated(3, "rank", values); }));
  show(dist, "calls that differ",
       kind_of([&] { distinit::barrier(dist, dist.rank() == 0 ? "one" : "another"); }));
}

}  // namespace

int main(int argc, char** argv) try {
  static std::string logged;
  distinit::set_log_handler([](distinit::LogLevel level, std::string_view message) {
    if (level == distinit::LogLevel::error) logged = message;
    std::cerr << message << '\n';
  });

  const distinit::Options options{.seed = 42,
                                  .seed_derivation = distinit::SeedDerivation::hashed,
                                  .deterministic = true,
                                  .gpus = "none",
                                  .gpus_per_rank = 1,
                                  .gpu_overflow = distinit::GpuOverflow::share,
                                  .gpu_visibility = distinit::GpuVisibility::narrow,
                                  .gpu_memory_limit = "none",
                                  .gpu_memory_growth = false,
                                  .allow_parallel_threads = true,
                                  .intra_op_threads = 1,
                                  .inter_op_threads = 1,
                                  .bind = distinit::Bind::none,
                                  .init_timeout = distinit::Seconds(120),
                                  .collective_timeout = std::chrono::minutes(2),
                                  .trace = std::nullopt,
                                  .log_level = distinit::LogLevel::error};
  distinit::Flags flags(argc, argv);
  flags.set("gpu_overflow", "share");
  const std::string start = argc > 1 ? argv[1] : "options";
  if (start == "comm") MPI_Init(&argc, &argv);
  Context& dist = start == "comm"    ? distinit::dist_init(options, MPI_COMM_WORLD)
                  : start == "flags" ? distinit::dist_init(flags, options)
                                     : distinit::dist_init(options);

  distinit::log(distinit::LogLevel::error, "a message of our own");
  show(dist, "logged", words(logged.find("a message of our own") != std::string::npos));
  show(dist, "help", words(distinit::Flags::help().find("--seed") != std::string::npos));
  context(dist);
  copies(dist);
  collectives(dist);
  sums<float>(dist);
  sums<double>(dist);
  sums<Float16>(dist);
  sums<BFloat16>(dist);
  exact_sums(dist);
  streams(dist);
  training(dist);
  errors(dist);

  if (start == "comm") MPI_Finalize();
  if (start == "flags") distinit::dist_finalize();
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
