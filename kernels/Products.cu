// A sum of products with nothing behind it. QUIPC_RHS is an `Along`.

#include "Products.h"

using namespace quipc::hopper;

extern "C" __global__ void __launch_bounds__(products::threads, 1)
    __cluster_dims__(products::clusterBlocks)
        quipc_products(const __grid_constant__ products::Arguments args) {
  products::Block<QUIPC_RHS, 1, false>(args).run([](int, int) {});
}
