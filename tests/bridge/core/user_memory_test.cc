// A tensor of a user's own type is ordered with the memory that it shares.
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "bridge/src/legacy/address_index.h"
#include "gate.h"

namespace gangway::test {
namespace {

struct Mine {
  static constexpr std::string_view kTypeName = "mine";
  DType dtype() const { return DType::kFloat32; }
  Dims shape() const { return sizes; }
  Device device() const { return Device::Cpu(); }

  std::shared_ptr<float> data;
  std::vector<int64_t> sizes;
};

struct SharedWithMine {
  SharedWithMine() {
    Ok(runtime->registry().Add(
        "mine_to_host", Cost::kShare,
        [](const Mine& tensor, const ConversionContext&) -> absl::StatusOr<DenseHostTensor> {
          GW_ASSIGN_OR_RETURN(auto buffer, Buffer::Adopt(tensor.data.get(), 4, tensor.data));
          return DenseHostTensor::Create(buffer, DType::kFloat32, *Layout::Compact(tensor.sizes));
        }));
    Ok(runtime->registry().Add(
        "host_to_mine", Cost::kShare, [](const DenseHostTensor& tensor, const ConversionContext&) {
          auto* data = static_cast<float*>(const_cast<void*>(tensor.data()));
          return Mine{{std::make_shared<DenseHostTensor>(tensor), data}, {1}};
        }));
  }

  std::shared_ptr<ManualQueue> queue = std::make_shared<ManualQueue>();
  std::unique_ptr<Runtime> runtime = MakeRuntime({"reference"}, {.work_queue = queue});
  const Mine mine = {std::make_shared<float>(1), {1}};
  const TensorHandle one = Host({1}, {1});
};

TEST_CASE_METHOD(SharedWithMine, "a write to a share comes between the reads of the original") {
  const bool wrapped_again = GENERATE(false, true);
  const bool dense_first = GENERATE(false, true);
  const TensorHandle dense =
      dense_first ? TensorHandle(Host({1}, {1})) : runtime->Convert(mine, "dense_host");
  const TensorHandle first = dense_first ? runtime->Convert(dense, "mine") : TensorHandle(mine);
  const Mine value = Ok(first.Await<Mine>());
  const auto original = [&] { return wrapped_again ? TensorHandle(value) : first; };
  // The queue runs the newest first. Only the promise keeps the write from running before `after`.
  Promise<DenseHostTensor> addend;
  const TensorHandle before = runtime->Execute("ref.Sum", {original()})[0];
  (void)runtime->Execute("ref.AddInPlace", {dense, one});
  (void)runtime->Execute("ref.AddInPlace", {dense, addend.async()});
  const TensorHandle after = runtime->Execute("ref.Sum", {original()})[0];
  queue->Drain();
  addend.Set(Host({1}, {10}));
  queue->Drain();
  CHECK(Read(*runtime, before) == Floats{1});
  CHECK(Read(*runtime, after) == Floats{12});
}

TEST_CASE_METHOD(SharedWithMine, "a write waits for a read that was issued before the share") {
  Promise<DenseHostTensor> addend;
  const TensorHandle before = runtime->Execute("ref.Add", {mine, addend.async()})[0];
  (void)runtime->Execute("ref.AddInPlace", {runtime->Convert(mine, "dense_host"), one});
  queue->Drain();
  addend.Set(Host({1}, {10}));
  queue->Drain();
  CHECK(Read(*runtime, before) == Floats{11});
  CHECK(*mine.data == 2);
}

TEST_CASE_METHOD(SharedWithMine, "the original is not ready until a write to its share has run") {
  const TensorHandle original = mine;
  (void)runtime->Execute("ref.AddInPlace", {runtime->Convert(original, "dense_host"), one});
  CHECK_FALSE(original.IsReady());
  queue->Drain();
  CHECK(*Ok(original.Await<Mine>()).data == 2);
}

TEST_CASE_METHOD(SharedWithMine, "a user's tensor does not wait for a write to other memory") {
  const Promise<DenseHostTensor> unset;
  const Results write =
      runtime->Execute("ref.AddInPlace", {runtime->Convert(mine, "dense_host"), unset.async()});
  CHECK(Read(*runtime, Mine{std::make_shared<float>(5), {1}}) == Floats{5});
  CHECK(write.Cancel());
}

TEST_CASE("the address index finds what a search of every range does") {
  using internal::AddressRange;
  std::mt19937 random(GENERATE(range(0U, 10U)));
  const auto any_range = [&] {
    return AddressRange(reinterpret_cast<void*>(1 + random() % 500),
                        1 + random() % (1 << random() % 8));
  };
  internal::AddressIndex<int> index;
  std::map<int, std::pair<AddressRange, internal::AddressIndex<int>::Position>> live;
  for (int id = 0; id < 300; ++id) {
    const AddressRange range = any_range();
    live.emplace(id, std::pair(range, index.Add(range, id)));
    if (const auto gone = live.find(static_cast<int>(random() % (id + 1))); gone != live.end())
      index.Remove(live.extract(gone).mapped().second);

    const AddressRange query = any_range();
    std::set<int> overlapping;
    std::set<int> containing;
    std::vector<AddressRange> cover;
    index.ForEachOverlap(query,
                         [&](AddressRange, int each) { return overlapping.insert(each).second; });
    index.ForEachContaining(query,
                            [&](AddressRange, int each) { return containing.insert(each).second; });
    index.ForEachInCover(query, [&](int each) { cover.push_back(live.at(each).first); });
    bool agrees = std::ranges::all_of(cover, [&](AddressRange c) { return c.Overlaps(query); });
    for (const auto& [each, entry] : live) {
      const AddressRange own = entry.first;
      const bool covered =
          std::ranges::any_of(cover, [&](AddressRange c) { return c.Overlaps(own); });
      agrees &= overlapping.contains(each) == own.Overlaps(query) &&
                containing.contains(each) == own.Contains(query) &&
                (covered || !own.Overlaps(query));
    }
    REQUIRE(agrees);
  }
}

}  // namespace
}  // namespace gangway::test
