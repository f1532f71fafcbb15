#pragma once

#include "worker/engine/graph/function.h"

// The C library's transcendental functions round as each version and processor likes. These are
// made of basic arithmetic, which IEEE 754 fixes, so they give the same bits everywhere. They are
// good to about 14 digits.
namespace ddp::engine {

double Exp(double x);
double Log(double x);
double Pow(double base, double exponent);
// Beyond a million, of the nearest float.
double Cos(double x);

// As Evaluate, with those functions.
double EvaluatePortably(Fn fn, double a, double b, double c);

}  // namespace ddp::engine
