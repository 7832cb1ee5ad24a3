// Random programs of shares, ops, copies and drops, against a model that runs them one step at a
// time. Threads run their programs at once, and pass their tensors on between rounds.
#include <array>
#include <barrier>
#include <catch2/catch_get_random_seed.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/gpu_runtime/variant_runtime.h"

namespace gangway::test {
namespace {

constexpr int kThreads = 3;
constexpr int kRounds = 3;
constexpr int kSteps = 25;  // of each thread in each round
constexpr int64_t kSide = 5;

// A square matrix, and what the model says of it.
struct Modelled {
  Floats Values() const {
    Floats values(kSide * kSide);
    for (int64_t i = 0; i < kSide * kSide; ++i) values[i] = At(i);
    return values;
  }
  float& At(int64_t i) const { return (*memory)[transposed ? i % kSide * kSide + i / kSide : i]; }

  TensorHandle tensor;
  std::shared_ptr<Floats> memory;  // aliases share it
  Device device;
  bool transposed = false;
  bool writable = true;
};

using Slots = std::array<Modelled, 4>;

struct Expectation {
  TensorHandle tensor;
  Floats values;
  size_t after_steps;
};

// One thread's program, which it makes up as it goes. It makes no assertion.
class RandomProgram {
 public:
  RandomProgram(Runtime& runtime, const std::vector<Ref<Stream>>& streams, const Slots& constants,
                bool immutable, unsigned seed)
      : runtime_(runtime),
        streams_(streams),
        constants_(constants),
        immutable_(immutable),
        random_(seed) {}

  void Step(Slots& slots) {
    const size_t target = Pick(slots.size());
    const size_t first = Pick(slots.size() + 1);
    const size_t second = Pick(slots.size() + 1);
    const auto input = [&](size_t i) {
      return i < slots.size() ? slots[i] : constants_[Pick(constants_.size())];
    };
    const Modelled a = input(first);
    const Modelled b = input(second);
    const Device last = streams_.back()->device();
    const Device devices[] = {kGpu0, kGpu0, last, last, Device::Cpu()};
    options_ = {.device = Pick(2) == 0 ? a.device : devices[Pick(5)]};
    const size_t stream = Pick(streams_.size());
    if (streams_[stream]->device() == options_.device) options_.stream = streams_[stream];
    log.push_back(absl::StrCat("t", target, " <- t", first, " t", second, " on ", *options_.device,
                               " stream ", stream));

    // Replacing a slot drops its tensor right after the work on it was issued.
    const size_t action = Pick(10);
    if (action < 3) {
      slots[target] = Compute(a, b);
    } else if (action < 6) {
      slots[target] = Convert(a, /*copy=*/action == 5);
    } else if (action == 6) {
      slots[target] = Transpose(a);
    } else if (action < 9) {
      AddInPlace(a, b);
    } else {
      Expect(a);
    }
  }

  void Expect(const Modelled& x) {
    Note("expect");
    const CallOptions copy = {.copy = CopyPolicy::kAlways};
    expected.push_back(
        {runtime_.Convert(x.tensor, kTypeOf<DenseHostTensor>, copy), x.Values(), log.size()});
  }

  std::vector<std::string> log;
  std::vector<Expectation> expected;

 private:
  size_t Pick(size_t count) { return random_() % count; }
  void Note(std::string_view what) { absl::StrAppend(&log.back(), ", ", what); }

  TensorHandle Run(const std::string& op, absl::Span<const Value> args) {
    const bool sync = Pick(4) == 0;
    Note(op + (sync ? " at once" : ""));
    return sync ? Now(runtime_, op, args, options_) : runtime_.Execute(op, args, {}, options_)[0];
  }

  Modelled Compute(const Modelled& a, const Modelled& b) {
    Modelled out = {.memory = std::make_shared<Floats>(a.Values()), .device = *options_.device};
    // The native kernels decline strides, and there is no TensorFlow to fall back to.
    const size_t owner = a.transposed || b.transposed ? Pick(2) : Pick(4);
    out.writable = owner != 1 || !immutable_;
    const std::string prefix = owner == 1 ? "var." : "ref.";
    if (Pick(2) == 0) {
      out.tensor = Run(owner < 2 ? prefix + "Add" : "tf.AddV2", {a.tensor, b.tensor});
      for (int64_t i = 0; i < kSide * kSide; ++i) out.At(i) += b.At(i);
    } else if (owner < 2) {
      out.tensor = Run(prefix + "Affine", {a.tensor, -0.5, 3});
      for (float& value : *out.memory) value = value * -0.5F + 3;
    } else {
      out.tensor = Run("tf.Relu", {a.tensor});
      for (float& value : *out.memory) value = std::max(value, 0.0F);
    }
    return out;
  }

  Modelled Convert(Modelled x, bool copy) {
    const Device device = *options_.device;
    const TensorType types[] = {
        "reference", "variant",
        device.is_gpu() ? kTypeOf<DenseGpuTensor> : kTypeOf<DenseHostTensor>};
    const size_t type = Pick(3);
    Note(absl::StrCat(copy ? "copy to " : "convert to ", types[type].name()));
    if (copy) options_.copy = CopyPolicy::kAlways;
    x.tensor = runtime_.Convert(x.tensor, types[type], options_);
    if (copy || device != x.device) x = {x.tensor, std::make_shared<Floats>(x.Values()), device};
    if (type == 1 && immutable_) {
      x.memory = std::make_shared<Floats>(*x.memory);
      x.writable = false;
    }
    return x;
  }

  Modelled Transpose(Modelled x) {
    options_ = {.device = x.device};
    x.tensor = Run("ref.Transpose", {x.tensor});
    x.transposed = !x.transposed;
    return x;
  }

  void AddInPlace(const Modelled& x, const Modelled& y) {
    if (!x.writable || (x.memory == y.memory && x.transposed != y.transposed)) return;
    const bool in_variant = !immutable_ && Pick(2) == 0;
    Run(in_variant ? "var.AddInPlace" : "ref.AddInPlace", {x.tensor, y.tensor});
    for (int64_t i = 0; i < kSide * kSide; ++i) x.At(i) += y.At(i);
  }

  Runtime& runtime_;
  const std::vector<Ref<Stream>>& streams_;
  const Slots& constants_;  // which every thread reads
  const bool immutable_;    // whether the variant plugin is
  std::mt19937 random_;
  CallOptions options_;
};

Slots FreshSlots(Runtime& runtime, Device last, bool writable) {
  Slots slots;
  for (size_t i = 0; i < slots.size(); ++i) {
    auto values = std::make_shared<Floats>(Ok(Iota({kSide, kSide}).ToVector<float>()));
    for (float& value : *values) value -= static_cast<float>(5 * i);
    const Device device = i % 2 == 0 ? kGpu0 : last;
    slots[i] = {Upload(runtime, Host({kSide, kSide}, *values), device), values, device, false,
                writable};
  }
  return slots;
}

TEST_CASE("random programs on several threads, streams and devices match a sequential model") {
  // Catch2's --rng-seed chooses other programs.
  const unsigned seed = Catch::getSeed() * 24 + GENERATE(range(0U, 24U, kThinning));
  const bool immutable = seed % 2 == 0;
  CAPTURE(seed);
  const GpuTest test({.staging_bytes = 1024});
  if (test.simulated()) {
    gw_sim_set_delays(seed, seed % 3 * 50);
    gw_sim_offer_peer_access(seed % 4 < 2);
  }
  const Device last = test.gpu->num_devices() > 1 ? kGpu1 : kGpu0;
  const VariantRuntime with(test,
                            immutable ? Variant::kHiddenAndImmutable : Variant::kHiddenStream);
  Runtime& runtime = *with.runtime;
  std::vector<Ref<Stream>> streams;
  for (const Device device : {kGpu0, kGpu0, last})
    streams.push_back(Ok(test.gpu->CreateStream(device)));

  const Slots constants = FreshSlots(runtime, last, /*writable=*/false);
  std::vector<Slots> slots;
  std::vector<RandomProgram> programs;
  for (int i = 0; i < kThreads; ++i) {
    slots.push_back(FreshSlots(runtime, last, /*writable=*/true));
    programs.emplace_back(runtime, streams, constants, immutable, seed * kThreads + i);
  }
  {
    std::barrier next_round(kThreads);
    std::array<std::jthread, kThreads> threads;
    for (int i = 0; i < kThreads; ++i) {
      threads[i] = std::jthread([&, i] {
        for (int round = 0; round < kRounds; ++round) {
          Slots& mine = slots[(i + round) % kThreads];
          for (int step = 0; step < kSteps; ++step) programs[i].Step(mine);
          for (const Modelled& x : mine) programs[i].Expect(x);
          next_round.arrive_and_wait();
        }
      });
    }
  }
  for (const RandomProgram& program : programs) {
    for (const Expectation& expected : program.expected) {
      INFO(absl::StrJoin(absl::MakeSpan(program.log.data(), expected.after_steps), "\n"));
      REQUIRE(Read(runtime, expected.tensor) == expected.values);
    }
  }
  Ok(runtime.Synchronize());
}

}  // namespace
}  // namespace gangway::test
