// The stand-in for the HIP runtime, with what a plugin needs as well: threads, the last error, and calls that fail.
#include <mutex>

#define hipSetDevice plainSetDevice
#define hipGetDevice plainGetDevice
#define hipMalloc plainMalloc
#define hipFree plainFree
#define hipModuleLoadData plainModuleLoadData
#define hipModuleUnload plainModuleUnload
#define hipModuleGetFunction plainModuleGetFunction
#define hipModuleLaunchKernel plainModuleLaunchKernel
#define hipFuncGetAttribute plainFuncGetAttribute
#define hipGetDevicePropertiesR0600 plainGetDevicePropertiesR0600
#define hipThreadExchangeStreamCaptureMode plainThreadExchangeStreamCaptureMode
#define hipGetLastError plainGetLastError
#include "../backends/amdhip64.cpp"
#undef hipSetDevice
#undef hipGetDevice
#undef hipMalloc
#undef hipFree
#undef hipModuleLoadData
#undef hipModuleUnload
#undef hipModuleGetFunction
#undef hipModuleLaunchKernel
#undef hipFuncGetAttribute
#undef hipGetDevicePropertiesR0600
#undef hipThreadExchangeStreamCaptureMode
#undef hipGetLastError

#include <utility>

extern "C" {
// For the tests: the name of a call that is to fail, and what every function says of itself.
char failing_call[64];
int function_attributes[] = {1024, 0};
}

static std::mutex one_at_a_time;
static thread_local int thread_device, thread_mode, thread_error;

// The stand-in's device and capture mode become each thread's own.
template <class Call> static int serve(const char* name, Call call) {
    const std::lock_guard lock(one_at_a_time);
    current = thread_device, mode = thread_mode;
    const int status = strcmp(name, failing_call) ? call() : invalid_value;
    thread_device = current, thread_mode = mode;
    return status ? thread_error = status : 0;
}
#define SERVE(call) { return serve(__func__, [&]() -> int { return call; }); }

extern "C" {
int hipGetLastError() { return std::exchange(thread_error, 0); }
int hipSetDevice(int device) SERVE(plainSetDevice(device))
int hipGetDevice(int* device) SERVE(plainGetDevice(device))
int hipGetDevicePropertiesR0600(void* out, int device) SERVE(plainGetDevicePropertiesR0600(out, device))
int hipThreadExchangeStreamCaptureMode(int* other) SERVE(plainThreadExchangeStreamCaptureMode(other))
int hipStreamGetDevice(void* stream, int* device)
    SERVE(objects.count(stream) ? (*device = objects[stream].device, 0) : invalid_handle)
int hipMalloc(void** address, size_t bytes) SERVE(plainMalloc(address, bytes))
int hipFree(void* address) SERVE(plainFree(address))
int hipModuleLoadData(void** module, const char* image)
    SERVE(would_end_a_capture() ? capture_unsupported : plainModuleLoadData(module, image))
int hipModuleUnload(void* module) SERVE(plainModuleUnload(module))
int hipModuleGetFunction(void** function, void* module, const char* name)
    SERVE(plainModuleGetFunction(function, module, name))
int hipFuncGetAttribute(int* value, int attribute, void*) SERVE((*value = function_attributes[attribute], 0))
int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void* stream, void** arguments, void** extra)
    SERVE(plainModuleLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra))
}
