// Making a tensor map. Both devices get the same checks, so the CPU finds what a GPU would refuse.
#pragma once

#include "support.h"

namespace fr {

// A failure is left in the frame's status, which stops the next launch.
void encode_tensor_map(Frame&, const TensorTiling&, TensorMap*);

}  // namespace fr
