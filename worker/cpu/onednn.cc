#include "worker/cpu/onednn.h"

#include <vector>

#include <absl/strings/str_cat.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

#include "worker/graph/memory_plan.h"

namespace ddp::cpu {
namespace {

using dnnl::memory;
using Tag = memory::format_tag;

const dnnl::engine& Engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

memory::desc Floats(const memory::dims& shape, Tag tag) {
  return {shape, memory::data_type::f32, tag};
}

dnnl::primitive_attr OwnScratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

// The one difference between versions 2 and 3 that matters here. `hint` is the forward pass's
// description, for a gradient.
template <typename Primitive, typename... Hint>
auto Describer(const Hint&... hint) {
  return [=](const auto&... settings) -> typename Primitive::primitive_desc {
#if DNNL_VERSION_MAJOR >= 3
    return {Engine(), settings..., hint..., OwnScratchpad()};
#else
    return {typename Primitive::desc(settings...), OwnScratchpad(), Engine(), hint...};
#endif
  };
}

}  // namespace

struct OneDnnConv::Plan {
  enum Tensor { kInput, kWeight, kBias, kOutput };

  // A tensor that the primitive wants in another layout goes through a copy in the scratch.
  struct Operand {
    Tensor tensor;
    int argument;
    bool written;
    memory::desc plain;
    memory::desc preferred;
    dnnl::reorder reorder;
    int64_t copy_offset = 0;
  };

  void Add(Tensor tensor, int argument, bool written, const memory::desc& plain) {
    Operand operand = {tensor, argument, written, plain,
                       description.query_md(dnnl::query::exec_arg_md, argument)};
    if (operand.preferred != plain) {
      operand.reorder = dnnl::reorder(
          dnnl::reorder::primitive_desc(Engine(), written ? operand.preferred : plain, Engine(),
                                        written ? plain : operand.preferred));
      operand.copy_offset = Take(operand.preferred);
    }
    operands.push_back(operand);
  }

  int64_t Take(const memory::desc& needed) {
    const auto floats = static_cast<int64_t>(needed.get_size() / sizeof(float)) + 1;
    return std::exchange(scratch_floats, scratch_floats + RoundUp(floats, kAlignment));
  }

  dnnl::primitive_desc description;
  dnnl::primitive primitive;
  std::vector<Operand> operands;
  int64_t scratchpad_offset = 0;
  int64_t scratch_floats = 0;
};

void UseOneThreadInOneDnn() { omp_set_num_threads(1); }

std::string OneDnnFingerprint() {
  const dnnl_version_t* version = dnnl::version();
  return absl::StrCat("oneDNN ", version->major, ".", version->minor, ".", version->patch, "/",
                      absl::Hex(static_cast<unsigned>(dnnl::get_effective_cpu_isa())));
}

void MatrixProduct(MatrixOperand left, MatrixOperand right, int64_t rows, int64_t columns,
                   int64_t depth, float* out) {
  dnnl::error::wrap_c_api(
      dnnl_sgemm(left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth, 1,
                 left.data, left.transposed ? rows : depth, right.data,
                 right.transposed ? depth : columns, 0, out, columns),
      "a matrix product failed");
}

OneDnnConv::OneDnnConv(Op op, const Window& window, int64_t samples, bool has_bias) {
  const Axis& rows = window.rows;
  const Axis& columns = window.columns;
  const memory::dims input = {samples, window.in_channels, rows.in, columns.in};
  const memory::dims output = {samples, window.out_channels, rows.out, columns.out};
  memory::dims weight = {window.out_channels / window.groups, window.in_channels / window.groups,
                         rows.kernel, columns.kernel};
  if (window.groups > 1) weight.insert(weight.begin(), window.groups);
  const memory::desc bias = has_bias ? Floats({window.out_channels}, Tag::x) : memory::desc();
  const auto describe = [&](const auto& describer, const auto&... head) {
    return describer(head..., Floats(output, Tag::any), memory::dims{rows.stride, columns.stride},
                     memory::dims{rows.dilation - 1, columns.dilation - 1},
                     memory::dims{rows.pad_before, columns.pad_before},
                     memory::dims{rows.pad_after, columns.pad_after});
  };
  const auto direct = dnnl::algorithm::convolution_direct;
  const memory::desc x = Floats(input, Tag::any);
  const memory::desc w = Floats(weight, Tag::any);
  const auto forward = describe(Describer<dnnl::convolution_forward>(),
                                dnnl::prop_kind::forward_training, direct, x, w, bias);

  const auto plan = std::make_shared<Plan>();
  const bool to_input = op == Op::kConvInputGradient;
  const bool to_weight = op == Op::kConvWeightGradient;
  if (to_input) {
    plan->description = describe(Describer<dnnl::convolution_backward_data>(forward), direct, x, w);
  } else if (to_weight) {
    plan->description =
        describe(Describer<dnnl::convolution_backward_weights>(forward), direct, x, w, bias);
  } else {
    plan->description = forward;
  }
  plan->primitive = dnnl::primitive(plan->description);
  plan->scratchpad_offset = plan->Take(plan->description.scratchpad_desc());
  plan->Add(Plan::kInput, to_input ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, to_input,
            Floats(input, Tag::nchw));
  plan->Add(Plan::kWeight, to_weight ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, to_weight,
            Floats(weight, window.groups > 1 ? Tag::goihw : Tag::oihw));
  if (has_bias)
    plan->Add(Plan::kBias, to_weight ? DNNL_ARG_DIFF_BIAS : DNNL_ARG_BIAS, to_weight, bias);
  plan->Add(Plan::kOutput, op == Op::kConv ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, op == Op::kConv,
            Floats(output, Tag::nchw));
  plan_ = plan;
}

int64_t OneDnnConv::scratch_floats() const { return plan_->scratch_floats; }

void OneDnnConv::Run(float* input, float* weight, float* bias, float* output,
                     float* scratch) const {
  thread_local dnnl::stream stream(Engine());
  float* const tensors[] = {input, weight, bias, output};
  std::unordered_map<int, memory> arguments;
  arguments[DNNL_ARG_SCRATCHPAD] = {plan_->description.scratchpad_desc(), Engine(),
                                    scratch + plan_->scratchpad_offset};
  for (const Plan::Operand& operand : plan_->operands) {
    memory plain(operand.plain, Engine(), tensors[operand.tensor]);
    memory& used = arguments[operand.argument] =
        operand.reorder ? memory(operand.preferred, Engine(), scratch + operand.copy_offset)
                        : plain;
    if (operand.reorder && !operand.written) operand.reorder.execute(stream, plain, used);
  }
  plan_->primitive.execute(stream, arguments);
  for (const Plan::Operand& operand : plan_->operands) {
    if (!operand.reorder || !operand.written) continue;
    memory plain(operand.plain, Engine(), tensors[operand.tensor]);
    operand.reorder.execute(stream, arguments[operand.argument], plain);
  }
  stream.wait();
}

}  // namespace ddp::cpu
