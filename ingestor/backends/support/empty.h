// Compiled to find out whether a compiler is installed and knows an arch.
extern "C" __global__ void ukd_no_kernel() {}
