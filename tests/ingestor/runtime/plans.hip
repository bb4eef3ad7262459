// y = x * scale + bias + offsets[i % 3], through the workspace, so that sharing one would show.
struct Offsets {
    int values[3];
};

extern "C" __global__ void stage(float* staged, const float* x, int stride, unsigned count, float scale) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) staged[i] = x[i * stride] * scale;
}

extern "C" __global__ void finish(float* y, const float* staged, const float* bias, Offsets offsets, int stride, long long count) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i * stride] = staged[i] + (bias ? bias[i] : 0) + offsets.values[i % 3];
}
