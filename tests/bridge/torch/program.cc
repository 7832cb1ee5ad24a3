#include "tests/bridge/torch/program.h"

#include <algorithm>
#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

constexpr int kStatements = 40;

class Author {
 public:
  Author(uint32_t seed, const Partners& partners) : random_(seed), partners_(partners) {}

  Program Write() && {
    for (int i = 0; i < 3; ++i) Input();
    constexpr std::pair<void (Author::*)(), int> kKinds[] = {
        {&Author::Input, 1},   {&Author::Pure, 5},    {&Author::View, 6},    {&Author::InPlace, 8},
        {&Author::Reshape, 4}, {&Author::Convert, 3}, {&Author::Foreign, 4}, {&Author::Drop, 1}};
    std::vector<void (Author::*)()> weighted;
    for (const auto& [kind, weight] : kKinds) weighted.insert(weighted.end(), weight, kind);
    for (int i = 0; i < kStatements; ++i) (this->*weighted[Below(std::ssize(weighted))])();
    program_.outputs.insert(program_.outputs.end(), live_.begin(), live_.end());
    return std::move(program_);
  }

 private:
  using Step = Program::Step;
  using Args = std::vector<Value>;

  // What is special about a PyTorch storage's counterpart in Gangway.
  struct Marks {
    bool read_only = false;
    // A PyTorch user or a lazy view has it. Then not every alias would follow it to new memory.
    bool fixed = false;
    bool in_tensorflow = false;
  };

  static Aten Of(const TensorHandle& tensor) { return *tensor.Await<Aten>(); }
  static Layout LayoutOf(const TensorHandle& tensor) {
    return *Layout::Strided(Of(tensor).shape(), Of(tensor).strides());
  }
  Marks& MarksOf(const TensorHandle& tensor) {
    const auto [marks, added] = marks_.try_emplace(Of(tensor).storage());
    if (added) marked_.push_back(Ok(Plain("aten::alias", {tensor}))[0]);
    return marks->second;
  }

  int64_t Below(int64_t limit) { return limit > 0 ? static_cast<int64_t>(random_()) % limit : 0; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }
  int64_t DimOf(const TensorHandle& tensor) { return Below(std::ssize(Of(tensor).shape())); }

  // Recent tensors are likelier, which makes long chains.
  TensorHandle Any() { return live_[std::max(Below(std::ssize(live_)), Below(std::ssize(live_)))]; }
  // A tensor of the same shape and dtype if one turns up, and else `tensor` itself.
  TensorHandle Like(const TensorHandle& tensor) {
    for (int i = 0; i < 8; ++i) {
      TensorHandle other = Any();
      if (Of(other).shape() == Of(tensor).shape() && Of(other).dtype() == Of(tensor).dtype()) {
        return other;
      }
    }
    return tensor;
  }
  TensorHandle Operand(const TensorHandle& tensor) { return Below(5) == 0 ? Any() : Like(tensor); }

  std::string Text(const Value& value) {
    if (const auto* tensor = value.As<TensorHandle>()) {
      auto& numbers = program_.numbers;
      return absl::StrCat("t", numbers.try_emplace(&tensor->state(), numbers.size()).first->second);
    }
    if (const auto* items = value.As<Value::List>()) {
      const auto item = [&](std::string* text, const Value& each) { *text += Text(each); };
      return absl::StrCat("[", absl::StrJoin(*items, ", ", item), "]");
    }
    return value.As<int64_t>() != nullptr ? absl::StrCat(*value.As<int64_t>()) : "_";
  }

  // Each result is a tensor of its own, even where ATen returns its argument.
  void Record(Step step, const std::vector<Aten>& results) {
    for (const Aten& result : results) {
      step.results.emplace_back(Ok(Plain("aten::alias", {result}))[0]);
      live_.push_back(step.results.back());
      MarksOf(live_.back()).fixed |= result.is_lazy();
      absl::StrAppend(&program_.listing, Text(live_.back()), ToString(result.shape()), " ");
    }
    absl::StrAppend(&program_.listing, results.empty() ? "" : "= ", step.name, Text(step.args));
    for (const Attr& attr : step.attrs) {
      absl::StrAppend(&program_.listing, " ", attr.name, "=", Text(attr.value));
    }
    absl::StrAppend(&program_.listing, step.copy ? " always" : "", step.fails ? " fails\n" : "\n");
    program_.steps.push_back(std::move(step));
  }

  void Call(const char* op, Args args, std::vector<Attr> attrs = {}) {
    const absl::StatusOr<std::vector<Aten>> results = Plain(op, args, attrs);
    Record({Step::kOp, op, std::move(args), std::move(attrs), {}, !results.ok()},
           results.value_or(std::vector<Aten>()));
  }

  // A write that fails would spoil its tensor, so it is left out of the program.
  bool Mutate(const char* op, Args args, std::vector<Attr> attrs = {}) {
    if (!Plain(op, args, attrs).ok()) return false;
    Record({Step::kOp, op, std::move(args), std::move(attrs)}, {});
    return true;
  }
  bool Writable(const TensorHandle& tensor) {
    return !MarksOf(tensor).read_only && Plain("aten::mul_.Scalar", {tensor, true}).ok();
  }

  void Input() {
    const auto shape = OneOf<std::vector<int64_t>>({{4, 4}, {4, 4}, {4, 4}, {4}, {2, 2, 4}});
    Floats values(Ok(Layout::Compact(shape)).num_elements());
    for (float& value : values) value = static_cast<float>(Below(2001) - 1000) / 777;
    const DenseHostTensor input = Host(shape, values);
    const bool adopted = Below(3) == 0;
    Record({.kind = Step::kInput,
            .name = adopted ? "adopted" : "dense",
            .input = input,
            .adopted = adopted},
           {Aten::CopyOf(input)});
    MarksOf(live_.back()) = {.fixed = adopted};
  }

  void Pure() {
    const TensorHandle x = Any();
    switch (Below(10)) {
      case 0:
        return Call(OneOf({"aten::sin", "aten::clone", "aten::rand_like"}), {x});
      case 1:
        return Call("aten::cumsum", {x, DimOf(x)});
      case 2:
        return Call("aten::sum.dim_IntList", {x, {DimOf(x)}, Below(2) == 0});
      case 3:
        return Call("aten::sub.Tensor", {x, Operand(x)});
      case 4:
        return Call("aten::to.dtype", {x, OneOf({DType::kFloat32, DType::kFloat64})});
      case 5:
      case 6:
        return Call("aten::relu", {x});
      default:
        return Call(OneOf({"aten::add.Tensor", "aten::mul.Tensor"}), {x, Operand(x)});
    }
  }

  void View() {
    const TensorHandle x = Any();
    const auto elements = static_cast<int64_t>(Of(x).storage_bytes()) * 8 / BitWidth(Of(x).dtype());
    switch (Below(11)) {
      case 0:
        return Call("aten::transpose.int", {x, DimOf(x), DimOf(x)});
      case 1:
        return Call("aten::slice.Tensor", {x, DimOf(x), Below(2), 2 + Below(3), 1 + Below(2)});
      case 2:
        return Call("aten::select.int", {x, DimOf(x), Below(2)});
      case 3:
        return Call(OneOf({"aten::view", "aten::reshape", "aten::_unsafe_view"}), {x, {-1, 4}});
      case 4:
        return Call("aten::chunk", {x, 2, DimOf(x)});
      case 5:
        return Call("aten::expand", {x, {4, 4}});
      case 6:
        return Call("aten::as_strided", {x, {4}, {1 + Below(2)}, Below(elements - 3)});
      case 7:
        return Call("aten::dropout", {x, 0.5, Below(3) == 0});
      case 8:
        return Call("aten::type_as", {x, Any()});
      case 9:
        if (!MarksOf(x).in_tensorflow) Call("aten::_neg_view", {x});
        return;
      default:
        return Call(OneOf({"aten::contiguous", "aten::alias"}), {x});
    }
  }

  void InPlace() {
    const TensorHandle x = Any();
    const TensorHandle y = Operand(x);
    if (!Writable(x)) return;
    switch (Below(8)) {
      case 0:
        return void(Mutate(OneOf({"aten::sin_", "aten::uniform_"}), {x}));
      case 1:
        return void(Mutate(OneOf({"aten::copy_", "aten::sub_.Tensor"}), {x, y}));
      case 2:
        if (Writable(y)) Mutate("aten::_foreach_add_.Scalar", {{x, y}, 0.25});
        return;
      case 3:
        return Call("aten::relu_", {x});  // and goes on to use what it returns
      default:
        Mutate(OneOf({"aten::add_.Tensor", "aten::mul_.Tensor"}), {x, y});
    }
  }

  // Ops that change a tensor's size, strides or storage.
  void Reshape() {
    const TensorHandle x = Any();
    const TensorHandle y = Any();
    if (MarksOf(x).read_only || Of(x).is_lazy()) return;
    const bool apart = Of(x).storage() != Of(y).storage();
    const bool alike = Of(x).dtype() == Of(y).dtype() && !Of(y).is_lazy();
    switch (Below(6)) {
      case 0:
        return void(Mutate("aten::transpose_", {x, DimOf(x), DimOf(x)}));
      case 1:
        return void(Below(2) == 0 ? Mutate("aten::squeeze_", {x})
                                  : Mutate("aten::unsqueeze_", {x, DimOf(x)}));
      case 2:
        return void(Mutate("aten::as_strided_", {x, {2, 2}, {1, 2}, Below(8)}));
      case 3:
        if (!alike || (MarksOf(x).fixed && MarksOf(y).in_tensorflow)) return;
        MarksOf(y).fixed |= MarksOf(x).fixed;
        return void(Mutate("aten::set_.source_Tensor", {x, y}));
      case 4:
        if (MarksOf(x).fixed) return;
        // Going through size 0 makes the strides compact, so the fill covers all new memory.
        Mutate("aten::resize_", {x, {0}});
        Mutate("aten::resize_", {x, {OneOf({4, 6}), 4}});
        return void(Mutate("aten::fill_.Scalar", {x, Below(9)}));
      default:
        if (!apart || !alike || MarksOf(x).fixed) return;
        Mutate("aten::resize_", {x, {0}});
        Mutate("aten::add.out", {y, y}, {{"out", x}});
    }
  }

  static Aten Compacted(const Aten& tensor) { return Aten::CopyOf(tensor.ToHost()); }

  void Convert() {
    const TensorHandle x = Any();
    Step step = {Step::kConvert, OneOf({"dense_host", "torch", "reference"}), {x}};
    if (step.name == "reference" && !partners_.reference) return;
    if (Below(3) == 0 || Of(x).is_lazy()) {
      step.copy = CopyPolicy::kAlways;
      return Record(std::move(step), {Compacted(Of(x))});
    }
    if (step.name == "torch" && MarksOf(x).fixed) return;  // it may convert to itself
    Record(std::move(step), {Of(x)});
  }

  // Ops and copies in other runtimes and on a GPU, each recorded with its equivalent in ATen.
  void Foreign() {
    const TensorHandle x = Any();
    const TensorHandle y = Like(x);
    if (Of(x).dtype() != DType::kFloat32 || Of(x).is_lazy() || Of(y).is_lazy()) return;
    const Aten sum = Compacted(Ok(Plain("aten::add.Tensor", {x, y}))[0]);
    const int64_t choice = Below(6);
    if (choice == 0 && partners_.reference) {
      Record({Step::kOp, "ref.Add", {x, y}}, {sum});
    } else if (choice == 1 && partners_.reference) {
      if (!LayoutOf(x).is_compact() || Of(x).storage() == Of(y).storage() || !Writable(x)) return;
      Ok(Plain("aten::add_.Tensor", {x, y}));
      Record({Step::kOp, "ref.AddInPlace", {x, y}}, {});
    } else if (choice == 2 && partners_.reference && Of(x).shape().size() == 2) {
      Record({Step::kOp, "ref.Transpose", {x}}, Ok(Plain("aten::t", {x})));
    } else if (choice == 3 && partners_.gpu) {
      Record({Step::kConvert, "dense_gpu", {x}}, {Compacted(Of(x))});
      const TensorHandle on_gpu = live_.back();
      live_.pop_back();
      Mutate(OneOf({"aten::add_.Tensor", "aten::sub_.Tensor"}), {on_gpu, y});
      Record({Step::kConvert, "dense_host", {on_gpu}}, {Compacted(Of(on_gpu))});
    } else if (choice == 4 && partners_.tensorflow && !Of(x).shape().empty()) {
      // Nothing could write fixed memory while TensorFlow holds it.
      if (MarksOf(x).fixed || LayoutOf(x).num_elements() == 0) return;
      MarksOf(x).in_tensorflow = true;
      Record({Step::kOp, "tf.Identity", {x}}, {Compacted(Of(x))});
      // Whether it shares depends on alignment, so no later op may see its storage.
      program_.outputs.push_back(live_.back());
      live_.pop_back();
    } else if (choice == 5 && partners_.tensorflow && LayoutOf(x).num_elements() != 0) {
      Record({Step::kOp, "tf.AddV2", {x, y}}, {sum});
      MarksOf(live_.back()) = {.read_only = true};
    }
  }

  void Drop() {
    if (live_.size() < 4) return;
    const auto dropped = live_.begin() + Below(std::ssize(live_));
    Record({Step::kDrop, "drop", {*dropped}}, {});
    live_.erase(dropped);
  }

  std::mt19937 random_;
  const Partners partners_;
  Program program_;
  std::vector<TensorHandle> live_;
  std::map<const void*, Marks> marks_;
  std::vector<Aten> marked_;  // keeps those storages' addresses from being reused
};

}  // namespace

Program MakeProgram(uint32_t seed, const Partners& partners) {
  SeedAten(seed);
  return Author(seed, partners).Write();
}

}  // namespace gangway::test
