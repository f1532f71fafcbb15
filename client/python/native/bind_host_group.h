#pragma once

#include "client/python/native/conversions.h"

namespace ddp::python {

// Our own transports, among processes that find each other through Python functions.
void BindHostGroup(py::module_& module);

}  // namespace ddp::python
