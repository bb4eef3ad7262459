// The plugin's HIP and HIPRTC calls, forwarded to CUDA and NVRTC, so that it can run on an NVIDIA GPU in tests.
// The device calls itself sm_90 or the like, and so the selection library gives programs for NVRTC.
#include <cuda.h>
#include <nvrtc.h>

#include <cstdio>

#include "plugin_hip.h"

#define TRY(call) \
    if (const int status = call) return status

static thread_local int current;

// HIP needs no context, so each call makes the device's own current.
static int enter() {
    static thread_local CUcontext contexts[64];
    TRY(cuInit(0));
    if (!contexts[current]) TRY(cuDevicePrimaryCtxRetain(&contexts[current], current));
    return cuCtxSetCurrent(contexts[current]);
}

static int attribute(CUdevice_attribute which, int device) {
    int value = 0;
    return cuDeviceGetAttribute(&value, which, device), value;
}
#define ATTRIBUTE(name, device) attribute(CU_DEVICE_ATTRIBUTE_##name, device)

extern "C" {
const char* hipGetErrorString(int status) {
    const char* text = nullptr;
    return cuGetErrorString(CUresult(status), &text) ? "unknown error" : text;
}
// CUDA does not tell the PCI chip id.
int hipDeviceGetAttribute(int*, int, int) { return CUDA_ERROR_INVALID_VALUE; }
int hipGetLastError() { return 0; }
int hipGetDevice(int* device) { return *device = current, enter(); }
int hipSetDevice(int device) { return current = device, enter(); }

int hipGetDevicePropertiesR0600(HipProperties* out, int device) {
    TRY(enter());
    snprintf(out->gcnArchName, sizeof out->gcnArchName, "sm_%d%d", ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, device),
             ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, device));
    out->sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    out->warpSize = ATTRIBUTE(WARP_SIZE, device);
    out->multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT, device);
    out->memoryClockRate = ATTRIBUTE(MEMORY_CLOCK_RATE, device);
    out->memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH, device);
    return cuDeviceTotalMem(&out->totalGlobalMem, device);
}

// The tests use one device.
int hipStreamGetDevice(void*, int* device) { return hipGetDevice(device); }
int hipStreamGetCaptureInfo(void* stream, int* capturing, unsigned long long*) {
    return cuStreamIsCapturing(CUstream(stream), (CUstreamCaptureStatus*)capturing);
}
int hipThreadExchangeStreamCaptureMode(int* mode) {
    return cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode);
}
int hipMalloc(void** address, size_t bytes) { return cuMemAlloc((CUdeviceptr*)address, bytes); }
int hipFree(void* address) { return cuMemFree(CUdeviceptr(address)); }
int hipModuleLoadData(void** module, const void* image) { return cuModuleLoadData((CUmodule*)module, image); }
int hipModuleUnload(void* module) { return cuModuleUnload(CUmodule(module)); }
int hipFuncGetAttribute(int* value, int which, void* function) {
    return cuFuncGetAttribute(value, CUfunction_attribute(which), CUfunction(function));
}

// On AMD a kernel may use all the shared memory there is. On NVIDIA it must ask.
int hipModuleGetFunction(void** function, void* module, const char* name) {
    int fixed;
    TRY(cuModuleGetFunction((CUfunction*)function, CUmodule(module), name));
    TRY(hipFuncGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, *function));
    const int room = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, current) - fixed;
    return cuFuncSetAttribute(CUfunction(*function), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room);
}
int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void* stream, void** arguments, void** extra) {
    return cuLaunchKernel(CUfunction(function), gx, gy, gz, bx, by, bz, shared, CUstream(stream), arguments, extra);
}

const char* hiprtcGetErrorString(int status) { return nvrtcGetErrorString(nvrtcResult(status)); }
int hiprtcCreateProgram(void** program, const char* text, const char* name, int count, const char** texts,
                        const char** names) {
    return nvrtcCreateProgram((nvrtcProgram*)program, text, name, count, texts, names);
}
int hiprtcDestroyProgram(void** program) { return nvrtcDestroyProgram((nvrtcProgram*)program); }
int hiprtcCompileProgram(void* program, int count, const char** options) {
    return nvrtcCompileProgram(nvrtcProgram(program), count, options);
}
int hiprtcGetProgramLogSize(void* program, size_t* bytes) {
    return nvrtcGetProgramLogSize(nvrtcProgram(program), bytes);
}
int hiprtcGetProgramLog(void* program, char* log) { return nvrtcGetProgramLog(nvrtcProgram(program), log); }
int hiprtcGetCodeSize(void* program, size_t* bytes) { return nvrtcGetCUBINSize(nvrtcProgram(program), bytes); }
int hiprtcGetCode(void* program, char* code) { return nvrtcGetCUBIN(nvrtcProgram(program), code); }
}
