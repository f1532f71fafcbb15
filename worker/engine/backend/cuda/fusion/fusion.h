#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace ddp::engine::cuda {

class Fusion;

// A step of a fusion, with operators that append more.
struct Term {
  Term Call(Fn fn, Term b, Term c) const;
  Term Call(Fn fn, Term b) const { return Call(fn, b, b); }
  Term Call(Fn fn) const { return Call(fn, *this); }
  Term operator+(Term b) const { return Call(Fn::kAdd, b); }
  Term operator-(Term b) const { return Call(Fn::kSub, b); }
  Term operator*(Term b) const { return Call(Fn::kMul, b); }
  Term operator/(Term b) const { return Call(Fn::kDiv, b); }
  Term operator*(double b) const;
  // Each element of a row gets its row's.
  Term RowSum() const;
  Term RowMax() const;

  Fusion* fusion = nullptr;
  int step = 0;
};

// Where each of a fusion's elements lies, in row-major order.
struct Access {
  ValueId value = kNoValue;
  Strided view;
  bool narrow = false;  // The value is stored as bfloat16.

  bool operator==(const Access&) const = default;
};

// One generated kernel: arithmetic on each element of a matrix, with sums along its rows or its
// columns. Formulas, softmax, the norms, copies and bias gradients are all written as fusions, and
// neighbours merge. Merging changes no bit, so a pipeline's stages compute what the whole does.
class Fusion {
 public:
  enum class Kind { kFunction, kRound, kRowSum, kRowMax };
  struct Step : FusedExpr::Step {
    Kind kind = Kind::kFunction;

    int arity() const { return kind == Kind::kFunction ? OperandsOf(fn) : 1; }
    bool Is(Fn function) const { return kind == Kind::kFunction && fn == function; }
    bool ReducesRow() const { return kind == Kind::kRowSum || kind == Kind::kRowMax; }
  };

  enum class Extent {
    kElements,
    kRows,        // The step is the same along a row, and is written once.
    kColumnSums,  // Of each slice of the rows, as [slice][column]. The view is not used.
  };
  struct Output {
    Access to;
    int step = 0;
    Extent extent = Extent::kElements;
  };

  // Elements that may be seen as any matrix.
  Fusion(std::string label, int64_t elements) : name(std::move(label)), count(elements) {}
  Fusion(std::string label, int64_t height, int64_t width)
      : name(std::move(label)), count(height * width), columns(width) {}

  Term Read(Access from);
  Term Number(double value);
  // Returns the formula's results.
  std::vector<Term> Apply(const FusedExpr& expr, const std::vector<Term>& operands);
  void Write(Access to, Term term, Extent extent = Extent::kElements);
  Term Add(Step step);

  bool ReducesRows() const;
  bool SumsColumns() const;
  bool Reads(ValueId value) const;
  bool Writes(ValueId value) const;

  // This and then `next` as one kernel, if that is possible and spares a pass over memory.
  std::optional<Fusion> MergedWith(const Fusion& next) const;
  // Drops the steps and inputs that no output needs.
  void Prune();

  std::string name;  // For profilers.
  int64_t count = 0;
  int64_t columns = 0;        // 0 if any will do.
  bool column_major = false;  // Of the large inputs. Only with Extent::kRows.
  std::vector<Access> inputs;
  std::vector<Step> steps;
  std::vector<Output> outputs;

 private:
  // Appends `other`'s step, whose earlier ones became `moved`.
  int Copy(const Fusion& other, int index, const std::vector<int>& moved);
};

}  // namespace ddp::engine::cuda
