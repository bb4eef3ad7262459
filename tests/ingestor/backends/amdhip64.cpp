// A stand-in for the HIP runtime at its C boundary: two devices whose memory is the host's. It runs no kernel.
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

// As from HIP 7, a failure is kept until hipGetLastError reads it.
static int last_error;
struct Failure {
    int code;
    operator int() const { return last_error = code; }
};
constexpr Failure invalid_value{1}, out_of_memory{2}, invalid_device{101}, invalid_image{200}, invalid_handle{400},
    not_found{500}, capture_unsupported{900};
enum { global_mode = 0, relaxed_mode = 2 };

struct Object {
    int device;
    std::string name;
    long launches;  // Those in a graph, or those before an event.
};

static std::map<void*, Object> objects;
static int current, mode = global_mode;
static long launches_run, launches_captured;
static unsigned long long captures;
static void* capturing;
static bool busy;
// The user objects of the capture under way, and of each graph.
using Token = std::shared_ptr<void>;
static std::map<void*, std::vector<Token>> tokens;

static int create(void** handle, std::string name = "", long launches = 0, size_t bytes = 1) {
    if (posix_memalign(handle, 256, bytes)) return out_of_memory;
    objects[*handle] = {current, name, launches};
    return 0;
}

static int destroy(void* handle) { return objects.erase(handle) ? free(handle), 0 : invalid_value; }
static bool would_end_a_capture() { return capturing && mode != relaxed_mode; }
static int copy(void* dst, const void* src, size_t bytes) { return memcpy(dst, src, bytes), 0; }

extern "C" {
// For the tests.
char properties[4096];
size_t properties_bytes;
int (*on_launch)(const char* name, const unsigned* shape, void* stream, void** arguments);
int live_objects() { return objects.size(); }

const char* hipGetErrorString(int error) { return error == out_of_memory.code ? "out of memory" : "it went wrong"; }
int hipGetLastError() { return std::exchange(last_error, 0); }
int hipGetDeviceCount(int* count) { return *count = 2, 0; }
int hipGetDevice(int* device) { return *device = current, 0; }
int hipSetDevice(int device) { return device < 2 ? current = device, 0 : invalid_device; }
int hipGetDevicePropertiesR0600(void* out, int) { return copy(out, properties, properties_bytes); }
// The second device stands for an older runtime, which does not know hipDeviceAttributePciChipId.
int hipDeviceGetAttribute(int* value, int attribute, int device) { return attribute == 10020 && !device ? *value = 0x74a2, 0 : invalid_value; }
int hipDeviceSynchronize() { return capturing ? capture_unsupported : (busy = false, 0); }

int hipMalloc(void** address, size_t bytes) { return would_end_a_capture() ? capture_unsupported : create(address, "", 0, bytes); }
int hipFree(void* address) { return would_end_a_capture() ? capture_unsupported : (busy = false, destroy(address)); }
int hipMemcpyHtoD(void* dst, void* src, size_t bytes) { return copy(dst, src, bytes); }
int hipMemcpyDtoH(void* dst, void* src, size_t bytes) { return copy(dst, src, bytes); }
int hipMemsetD8(void* dst, unsigned char byte, size_t bytes) { return memset(dst, byte, bytes), 0; }

int hipModuleLoadData(void** module, const char* image) {
    constexpr unsigned char amdgpu = 224;
    return memcmp(image, "\177ELF", 4) || static_cast<unsigned char>(image[18]) != amdgpu ? invalid_image : create(module);
}
// The real one would take the code from under a running kernel.
int hipModuleUnload(void* module) { return busy ? invalid_value : destroy(module); }
int hipModuleGetFunction(void** function, void* module, const char* name) {
    return objects.count(module) ? objects[*function = module].name = name, 0 : not_found;
}
int hipFuncGetAttribute(int* value, int attribute, void*) { return *value = 1024, attribute ? invalid_value : 0; }

int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void* stream, void** arguments, void** extra) {
    if (!objects.count(function) || objects[function].device != current) return invalid_handle;
    if (!arguments == !extra) return invalid_value;
    ++(stream && stream == capturing ? launches_captured : launches_run);
    busy = true;
    const unsigned shape[] = {gx, gy, gz, bx, by, bz, shared};
    const int status = on_launch(objects[function].name.c_str(), shape, stream, arguments);
    return status ? Failure{status} : 0;
}

int hipStreamCreateWithFlags(void** stream, unsigned) { return create(stream); }
int hipStreamDestroy(void* stream) { return destroy(stream); }
int hipStreamBeginCapture(void* stream, int) { return capturing = stream, launches_captured = 0, ++captures, 0; }
int hipStreamEndCapture(void*, void** graph) {
    const int status = create(graph, "", launches_captured);
    return capturing = nullptr, tokens[*graph].swap(tokens[&tokens]), status;
}
int hipStreamSynchronize(void* stream) { return stream == capturing && stream || would_end_a_capture() ? capture_unsupported : 0; }
int hipStreamGetCaptureInfo_v2(void* stream, int* status, void*, void** graph, void*, void*) { return *status = stream == capturing, *graph = &tokens, 0; }
int hipUserObjectCreate(Token** token, void* argument, void (*end)(void*), unsigned count, unsigned flags) {
    return count == 1 && flags == 1 ? *token = new Token(argument, end), 0 : invalid_value;
}
int hipGraphRetainUserObject(void* graph, Token* token, unsigned count, unsigned flags) {
    return count == 1 && flags == 1 ? tokens[graph].push_back(*token), delete token, 0 : invalid_value;
}
int hipStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id) {
    return stream == reinterpret_cast<void*>(666) ? invalid_handle : (*status = stream == capturing, *id = captures, 0);
}
int hipThreadExchangeStreamCaptureMode(int* other) { return std::swap(mode, *other), 0; }

int hipGraphInstantiateWithFlags(void** replay, void* graph, unsigned long long) { return create(replay, "cold", objects.at(graph).launches); }
// Uploading does nothing, and a graph's first replay takes as long as four more kernels.
int hipGraphUpload(void* replay, void*) { return objects.count(replay) ? 0 : invalid_value; }
int hipGraphLaunch(void* replay, void*) {
    Object& graph = objects.at(replay);
    return launches_run += graph.launches + (std::exchange(graph.name, "") == "cold" ? 4 : 0), 0;
}
int hipGraphDestroy(void* graph) { return tokens.erase(graph), destroy(graph); }
int hipGraphExecDestroy(void* replay) { return destroy(replay); }

// Every kernel takes 0.25 ms.
int hipEventCreateWithFlags(void** event, unsigned) { return create(event); }
int hipEventRecord(void* event, void*) { return objects.at(event).launches = launches_run, 0; }
int hipEventSynchronize(void*) { return 0; }
int hipEventElapsedTime(float* ms, void* start, void* stop) { return *ms = 0.25f * (objects.at(stop).launches - objects.at(start).launches), 0; }
int hipEventDestroy(void* event) { return destroy(event); }
}
