// mma.sync and wgmma. A warp computes its own 16 rows of either.
#pragma once

namespace emulator {

void reset_products();
void check_products_at_exit();

}  // namespace emulator
