// What a warpgroup does to a loaded stage before the state may use it.
#pragma once

#include "linear/chunks/channel_gates.cuh"
#include "linear/chunks/head_gates.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
using Preparer = std::conditional_t<Config::kHasChannelGates, ChannelGatePreparer<Config>,
                                    HeadGatePreparer<Config, Products>>;

}  // namespace attngen::linear::chunks
