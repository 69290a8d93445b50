// The chunked form on Hopper, where a block's warpgroups have roles.
#pragma once

#include "linear/chunks/hopper/channel_gates.cuh"
#include "linear/chunks/hopper/head_gates.cuh"

namespace attngen::linear::chunks::hopper {

template <class Config>
using Kernel = std::conditional_t<Config::kHasChannelGates, ChannelGateBlock<Config>, HeadGateBlock<Config>>;

}  // namespace attngen::linear::chunks::hopper
