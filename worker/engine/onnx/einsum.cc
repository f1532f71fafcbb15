// The import rule for Einsum, as matrix products from left to right.

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

// A tensor with a letter for each axis. Digits stand for the axes of "...".
struct Lettered {
  bool Has(char letter) const { return letters.find(letter) != std::string::npos; }
  int64_t AxisOf(char letter) const { return static_cast<int64_t>(letters.find(letter)); }
  Shape SizesOf(const std::string& some) const {
    Shape sizes;
    for (const char letter : some) sizes.push_back(tensor.shape()[AxisOf(letter)]);
    return sizes;
  }
  Tensor InOrder(const std::string& all) const {
    Shape order;
    for (const char letter : all) order.push_back(AxisOf(letter));
    return Transpose(tensor, order);
  }

  Tensor tensor;
  std::string letters;
};

template <typename Predicate>
std::string Only(std::string letters, const Predicate& holds) {
  std::erase_if(letters, std::not_fn(holds));
  return letters;
}

// The open axes line up from the right.
std::string Spelled(const std::string& term, int64_t open_axes) {
  const std::string digits = "76543210";
  return absl::StrReplaceAll(
      term, {{"...", digits.substr(digits.size() - std::clamp<int64_t>(open_axes, 0, kMaxAxes))}});
}

// A letter that stands twice takes the diagonal.
Lettered Labelled(const Tensor& x, const std::string& term) {
  const std::string letters = Spelled(term, x.rank() - std::ssize(term) + 3);
  Require(std::ssize(letters) == x.rank(), "the term ", Quoted(term), " does not fit the shape ",
          FormatShape(x.shape()), ".");
  Lettered result;
  Strided view = {.offset = x.at.offset};
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (!result.Has(letters[axis])) {
      result.letters += letters[axis];
      view.shape.push_back(x.shape()[axis]);
      view.strides.push_back(0);
    }
    const int64_t place = result.AxisOf(letters[axis]);
    Require(view.shape[place] == x.shape()[axis], "it takes the diagonal of what is not square.");
    view.strides[place] += x.at.strides[axis];
  }
  result.tensor = x.Viewed(view);
  return result;
}

Lettered SummedTo(const Lettered& x, const std::string& needed) {
  const auto is_needed = [&](char letter) { return needed.find(letter) != std::string::npos; };
  Shape axes;
  for (const char letter : Only(x.letters, std::not_fn(is_needed)))
    axes.push_back(x.AxisOf(letter));
  const std::string kept = Only(x.letters, is_needed);
  return {Reshape(Sum(x.tensor, axes), x.SizesOf(kept)), kept};
}

Lettered Contracted(Graph& graph, Lettered a, Lettered b, const std::string& needed) {
  a = SummedTo(a, needed + b.letters);
  b = SummedTo(b, needed + a.letters);
  const std::string shared = Only(a.letters, [&](char letter) { return b.Has(letter); });
  const Shape sizes = BroadcastShape(a.SizesOf(shared), b.SizesOf(shared));
  for (Lettered* x : {&a, &b}) {
    Shape shape = x->tensor.shape();
    for (size_t i = 0; i < shared.size(); ++i) shape[x->AxisOf(shared[i])] = sizes[i];
    x->tensor = Broadcast(x->tensor, shape);
  }
  const auto is_needed = [&](char letter) { return needed.find(letter) != std::string::npos; };
  const std::string batch = Only(shared, is_needed);
  const std::string depth = Only(shared, std::not_fn(is_needed));
  const std::string rows = Only(a.letters, [&](char letter) { return !b.Has(letter); });
  const std::string columns = Only(b.letters, [&](char letter) { return !a.Has(letter); });
  const auto matrices = [&](const Lettered& x, const std::string& down, const std::string& across) {
    const Shape shape =
        Appended(Appended(x.SizesOf(batch), Volume(x.SizesOf(down))), Volume(x.SizesOf(across)));
    return Reshape(x.InOrder(batch + down + across), shape);
  };
  const Tensor left = matrices(a, rows, depth);
  const Tensor right = matrices(b, depth, columns);
  const bool by_elements = depth.empty() || IsInteger(left.type);
  const Tensor product =
      by_elements ? Sum(Unsqueezed(left, left.rank()) * Unsqueezed(right, right.rank() - 2),
                        {left.rank() - 1})
                  : MatMul(graph, left, right);
  Shape shape = a.SizesOf(batch + rows);
  for (const int64_t size : b.SizesOf(columns)) shape.push_back(size);
  return {Reshape(product, shape), batch + rows + columns};
}

Tensor Einsum(Importer& in) {
  const std::string equation = absl::StrReplaceAll(in.Text("equation", ""), {{" ", ""}});
  const std::vector<std::string> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string> terms = absl::StrSplit(sides[0], ',');
  const Tensors tensors = in.All();
  Require(sides.size() <= 2 && terms.size() == tensors.size(), "the equation ", Quoted(equation),
          " does not fit its inputs.");
  std::vector<Lettered> operands;
  int64_t open_axes = 0;
  for (size_t i = 0; i < terms.size(); ++i) {
    operands.push_back(Labelled(tensors[i], terms[i]));
    open_axes = std::max(open_axes, std::ssize(Only(operands[i].letters, absl::ascii_isdigit)));
  }
  // Without an arrow, the result has the letters that stand once, in the alphabet's order.
  std::string once = Only(sides[0], [&](char letter) {
    return absl::ascii_isalpha(letter) && std::ranges::count(sides[0], letter) == 1;
  });
  std::ranges::sort(once);
  const std::string wanted = Spelled(sides.size() == 2 ? sides[1] : "..." + once, open_axes);

  Lettered result = operands[0];
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = wanted;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += operands[later].letters;
    result = Contracted(in.graph(), result, operands[i], needed);
  }
  result = SummedTo(result, wanted);
  Require(std::ranges::is_permutation(result.letters, wanted), "the result of ", Quoted(equation),
          " has a letter twice, or one that no input has.");
  return result.InOrder(wanted);
}

}  // namespace

ImportRules EinsumRules() { return {{"Einsum", Einsum}}; }

}  // namespace ddp::engine
