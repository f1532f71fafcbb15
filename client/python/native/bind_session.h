#pragma once

#include "client/python/native/conversions.h"

namespace ddp::python {

// Link, Settings and Session.
void BindSession(py::module_& module);

}  // namespace ddp::python
