// A Device whose work is done by a Python object, `gangline.cuda._pipeline.GpuCall`.
#pragma once

#include "python/arrays.hpp"

namespace gangline {

std::unique_ptr<Device> python_device(nb::object);

}  // namespace gangline
