// Import rules for the recurrent layers, which are unrolled over the sequence.

#include <absl/strings/str_join.h>

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

constexpr int64_t kLongestSequence = 2048;

// The inputs, in ONNX's order.
enum RecurrentInput { kSequence, kWeights, kRecurrence, kBiases, kLengths, kFirstState };
constexpr int kPeepholes = 7;

// One direction of a layer. A state is the hidden vectors and, for an LSTM, the cells.
class OneDirection {
 public:
  OneDirection(const Importer& in, int64_t index, std::vector<Fn> activations)
      : in_(in),
        index_(index),
        width_(in[kRecurrence].shape().back()),
        activations_(std::move(activations)),
        recurrence_(Own(kRecurrence)) {
    const int64_t rows = recurrence_.shape()[0];
    if (!in.Has(kBiases)) return;
    const Tensor biases = Reshape(Own(kBiases), {2, rows});
    input_bias_ = Gather(biases, 0, 0);
    hidden_bias_ = Gather(biases, 0, 1);
  }

  // The inputs' share of the gates needs no earlier step, so it is one product for all of them.
  Tensor Project(const Tensor& sequence, bool with_hidden_bias) const {
    const Tensor product = MatMul(in_.graph(), sequence, MoveAxis(Own(kWeights), 0, 1));
    if (!input_bias_) return product;
    return product + (with_hidden_bias ? *input_bias_ + *hidden_bias_ : *input_bias_);
  }

  Tensors Rnn(const Tensor& x, const Tensors& state) const {
    return {Activated(0, x + Recurred(state[0], recurrence_))};
  }

  Tensors Gru(const Tensor& x, const Tensors& state) const {
    const Tensor& hidden = state[0];
    const bool resets_late = in_.Int("linear_before_reset", 0) != 0;
    const Tensor bias = hidden_bias_.value_or(Broadcast(0, {3 * width_}));
    const Tensor all = Recurred(hidden, recurrence_) + bias;
    const Tensor update = Activated(0, Gate(x, 0) + Gate(all, 0));
    const Tensor reset = Activated(0, Gate(x, 1) + Gate(all, 1));
    const Tensor past =
        resets_late
            ? reset * Gate(all, 2)
            : Recurred(reset * hidden, Slice(recurrence_, 0, 2 * width_, width_)) + Gate(bias, 2);
    const Tensor fresh = Activated(1, Gate(x, 2) + past);
    return {fresh + update * (hidden - fresh)};
  }

  Tensors Lstm(const Tensor& x, const Tensors& state) const {
    const Tensor all = x + Recurred(state[0], recurrence_);
    const auto gate = [&](int64_t which, const Tensor& cell) {
      return Activated(0, in_.Has(kPeepholes)
                              ? Gate(all, which) + Gate(Own(kPeepholes), which) * cell
                              : Gate(all, which));
    };
    const Tensor input = gate(0, state[1]);
    const Tensor forget = in_.Int("input_forget", 0) != 0 ? 1 - input : gate(2, state[1]);
    const Tensor cell = forget * state[1] + input * Activated(1, Gate(all, 3));
    return {gate(1, cell) * Apply(activations_[2], {cell}), cell};
  }

 private:
  Tensor Own(int input) const { return Gather(in_[input], 0, static_cast<double>(index_)); }
  Tensor Gate(const Tensor& gates, int64_t which) const {
    return Slice(gates, gates.rank() - 1, which * width_, width_);
  }
  Tensor Recurred(const Tensor& hidden, const Tensor& weights) const {
    return MatMul(in_.graph(), hidden, MoveAxis(weights, 0, 1));
  }
  Tensor Activated(int which, const Tensor& x) const {
    const double limit = in_.Float("clip", 0);
    return Apply(activations_[which], {limit > 0 ? Apply(Fn::kClamp, {x, -limit, limit}) : x});
  }

  const Importer& in_;
  int64_t index_;
  int64_t width_;
  std::vector<Fn> activations_;
  Tensor recurrence_;
  MaybeTensor input_bias_;
  MaybeTensor hidden_bias_;
};

struct Cell {
  Tensors (OneDirection::*step)(const Tensor& x, const Tensors& state) const;
  int64_t gates;
  int states;
  std::vector<Fn> activations;
};

std::vector<Fn> ActivationsOf(const Importer& in, const Cell& cell, int64_t direction) {
  static const std::map<std::string, Fn> known = {
      {"Relu", Fn::kRelu}, {"Sigmoid", Fn::kSigmoid}, {"Tanh", Fn::kTanh}};
  std::vector<Fn> chosen = cell.activations;
  const onnx::AttributeProto* given = in.Attribute("activations");
  for (int i = 0; given != nullptr && i < std::ssize(chosen); ++i) {
    const int at = static_cast<int>(direction * std::ssize(chosen)) + i;
    Require(at < given->strings_size() && known.contains(given->strings(at)),
            "it needs Relu, Sigmoid or Tanh for each of its activations.");
    chosen[i] = known.at(given->strings(at));
  }
  return chosen;
}

Tensor Stacked(Tensors parts, int64_t axis) {
  for (Tensor& part : parts) part = Unsqueezed(part, axis);
  return Concat(parts, axis);
}

// The hidden vectors of all steps, and then the last state.
Tensors Unroll(const Importer& in, const Cell& cell, int64_t index, bool backward) {
  const int64_t time_axis = in.Int("layout", 0) != 0 ? 1 : 0;
  const int64_t steps = in[kSequence].shape()[time_axis];
  const Shape shape = {in[kSequence].shape()[1 - time_axis], in[kRecurrence].shape().back()};
  const OneDirection direction(in, index, ActivationsOf(in, cell, index));
  const Tensor projected = direction.Project(in[kSequence], cell.step != &OneDirection::Gru);
  Tensors state;
  for (int input = kFirstState; input < kFirstState + cell.states; ++input) {
    const Tensor first =
        in.Has(input) ? Gather(in[input], time_axis, static_cast<double>(index)) : 0;
    state.push_back(Broadcast(first.As(Element::kFloat), shape));
  }
  Tensors outputs(steps);
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t step = backward ? steps - 1 - done : done;
    const auto now = static_cast<double>(step);
    Tensors next = (direction.*cell.step)(Gather(projected, time_axis, now), state);
    outputs[step] = next[0];
    if (in.Has(kLengths)) {
      const Tensor within = now < Unsqueezed(in[kLengths], 1);
      outputs[step] = Where(within, next[0], 0);
      for (int i = 0; i < cell.states; ++i) next[i] = Where(within, next[i], state[i]);
    }
    state = std::move(next);
  }
  state.insert(state.begin(), Stacked(outputs, time_axis));
  return state;
}

ImportRule Recurrent(const Cell& cell) {
  return [cell](Importer& in) {
    const std::string way = in.Text("direction", "forward");
    const int64_t directions = way == "bidirectional" ? 2 : 1;
    const int64_t time_axis = in.Int("layout", 0) != 0 ? 1 : 0;
    const Shape& recurrence = in[kRecurrence].shape();
    Require(
        in[kSequence].rank() == 3 && in[kSequence].size() > 0 && recurrence.size() == 3 &&
            recurrence == Shape{directions, cell.gates * recurrence[2], recurrence[2]} &&
            in[kWeights].shape() == Shape{directions, recurrence[1], in[kSequence].shape()[2]} &&
            (!in.Has(kPeepholes) || in[kPeepholes].shape() == Shape{directions, 3 * recurrence[2]}),
        "its input of the shape ", FormatShape(in[kSequence].shape()),
        " does not fit its weights. Check the layer's size against the data's shape.");
    for (int input = kBiases; input < kPeepholes; ++input) {
      Require(!in.Has(input) || in[input].rank() == (input == kBiases    ? 2
                                                     : input == kLengths ? 1
                                                                         : 3),
              "its input ", input, " has the shape ",
              in.Has(input) ? FormatShape(in[input].shape()) : "", ".");
    }
    Require(in[kSequence].shape()[time_axis] <= kLongestSequence, "its sequences have ",
            WithCommas(in[kSequence].shape()[time_axis]), " steps; the limit is ",
            WithCommas(kLongestSequence), ".");
    std::vector<Tensors> by_output(1 + cell.states);
    for (int64_t index = 0; index < directions; ++index) {
      const Tensors outputs = Unroll(in, cell, index, index == 1 || way == "reverse");
      for (size_t i = 0; i < outputs.size(); ++i) by_output[i].push_back(outputs[i]);
    }
    Tensors outputs;
    for (const Tensors& parts : by_output) {
      const int64_t axis = time_axis + (outputs.empty() ? 1 : 0);
      outputs.push_back(directions == 1 ? Unsqueezed(parts[0], axis) : Stacked(parts, axis));
    }
    return outputs;
  };
}

}  // namespace

ImportRules RecurrentRules() {
  return {{"GRU", Recurrent({&OneDirection::Gru, 3, 1, {Fn::kSigmoid, Fn::kTanh}})},
          {"LSTM", Recurrent({&OneDirection::Lstm, 4, 2, {Fn::kSigmoid, Fn::kTanh, Fn::kTanh}})},
          {"RNN", Recurrent({&OneDirection::Rnn, 1, 1, {Fn::kTanh}})}};
}

}  // namespace ddp::engine
