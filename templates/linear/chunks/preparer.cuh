// What a warpgroup does to a stage before the state may use it. It is made before the stage is free, `begin`
// follows the start of the tiles' copies, and `finish` their end.
#pragma once

#include "linear/chunks/channel_gates.cuh"
#include "linear/chunks/head_gates.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
using Preparer = std::conditional_t<Config::kHasChannelGates, ChannelGatePreparer<Config>,
                                    HeadGatePreparer<Config, Products>>;

}  // namespace attngen::linear::chunks
