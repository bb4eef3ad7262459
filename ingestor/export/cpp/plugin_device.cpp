// Everything that calls HIP or HIPRTC: devices, and compiling, checking, launching and keeping kernels.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "plugin.h"
#include "plugin_hip.h"

namespace ukd::plugin {
namespace {

constexpr size_t mostCachedKernels = UKD_CACHED_KERNELS;

// From HIP 7 a thread keeps its last failure until it is read, and the next library to check would see ours.
bool failed(int status) {
    if (status) hipGetLastError();
    return status;
}

void checkHip(int status, const char* call) {
    if (!failed(status)) return;
    const Status kind = status == hipErrorOutOfMemory ? Status::allocFailed : Status::internalError;
    fail(kind, {call, " failed: ", hipGetErrorString(status), " (", status, ")"});
}

void checkHiprtc(int status, const char* call) {
    if (status) fail(Status::internalError, {call, " failed: ", hiprtcGetErrorString(status)});
}

#define UKD_HIP(call, ...) checkHip(call(__VA_ARGS__), #call)
#define UKD_HIPRTC(call, ...) checkHiprtc(call(__VA_ARGS__), #call)

// Lets this thread load and free on a device without ending a graph capture that is under way.
class BesideCaptures {
public:
    explicit BesideCaptures(int device) : current_(device) { UKD_HIP(hipThreadExchangeStreamCaptureMode, &mode_); }
    ~BesideCaptures() { failed(hipThreadExchangeStreamCaptureMode(&mode_)); }

private:
    CurrentDevice current_;
    int mode_ = hipStreamCaptureModeRelaxed;
};

std::string compile(const Program& program, const char* entry) {
    std::vector<const char*> names, texts, options;
    for (const Header& header : program.headers) names.push_back(header.name), texts.push_back(header.text);
    for (const std::string& option : program.options) options.push_back(option.c_str());
    void* handle = nullptr;
    UKD_HIPRTC(hiprtcCreateProgram, &handle, program.main.c_str(), "ukd_main.cpp", names.size(), texts.data(),
               names.data());
    const std::unique_ptr<void*, int (*)(void**)> owner(&handle, hiprtcDestroyProgram);
    size_t bytes = 0;
    if (const int status = hiprtcCompileProgram(handle, options.size(), options.data())) {
        UKD_HIPRTC(hiprtcGetProgramLogSize, handle, &bytes);
        std::string report(bytes, '\0');
        if (bytes) UKD_HIPRTC(hiprtcGetProgramLog, handle, report.data());
        fail(Status::internalError,
             {entry, " does not compile (", hiprtcGetErrorString(status), "):\n", report.c_str()});
    }
    UKD_HIPRTC(hiprtcGetCodeSize, handle, &bytes);
    std::string code(bytes, '\0');
    UKD_HIPRTC(hiprtcGetCode, handle, code.data());
    return code;
}

std::string_view recordedSignature(std::string_view code, const char* entry) {
    constexpr std::string_view marker = "ukd-signature:";
    const size_t start = code.find(marker), end = code.find(';', start);
    if (end == code.npos) fail(Status::internalError, {entry, " was compiled with no record of its parameters"});
    return code.substr(start + marker.size(), end - start - marker.size());
}

// One field of a signature.
struct Parameter {
    static constexpr size_t width = 6;
    char kind;
    size_t bytes;

    std::string shown() const {
        if (kind == 'p') return "a pointer";
        return join({"a ", bytes * 8, "-bit ", kind == 'i' ? "integer" : kind == 'f' ? "float" : "value"});
    }
};

Parameter declared(const Argument& argument) {
    if (argument.kind == Argument::Kind::tensorMap) fail(Status::internalError, {"HIP has no tensor maps"});
    if (argument.kind == Argument::Kind::prepared) return {'p', 8};
    if (argument.kind == Argument::Kind::pointer || argument.kind == Argument::Kind::workspace) return {'p', 8};
    if (argument.kind == Argument::Kind::sides) return {'v', 8 * std::max<size_t>(argument.parts.size(), 1)};
    const size_t one = argument.type == ScalarType::i64 ? 8 : 4;
    if (argument.kind == Argument::Kind::scalar && argument.bytes.size() != one) return {'v', argument.bytes.size()};
    return {argument.type == ScalarType::f32 ? 'f' : 'i', one};
}

// Headers and code objects are static, so their addresses stand for them.
std::string cacheKey(const Launch& launch, int device) {
    const auto address = [](const char* data) { return join({reinterpret_cast<uintptr_t>(data), " "}); };
    std::string key = join({device, " ", launch.entry, " "});
    if (const auto* object = std::get_if<CodeObject>(&launch.code)) return key + address(object->bytes.data());
    const Program& program = std::get<Program>(launch.code);
    for (const Header& header : program.headers) key += address(header.text);
    for (const std::string& option : program.options) key += option + '\0';
    return key + program.main;
}

Target describe(int device) {
    HipProperties found{};
    UKD_HIP(hipGetDevicePropertiesR0600, &found, device);
    DeviceFacts facts;
    facts.arch.assign(found.gcnArchName, strnlen(found.gcnArchName, sizeof found.gcnArchName));
    facts.warpSize = found.warpSize;
    facts.ldsSize = found.sharedMemPerBlock;
    facts.cuCount = found.multiProcessorCount;
    facts.totalGlobalMem = found.totalGlobalMem;
    facts.memoryBusWidth = found.memoryBusWidth;
    facts.memoryClockRate = found.memoryClockRate;
    // An older runtime does not have this attribute.
    if (int chip; !failed(hipDeviceGetAttribute(&chip, hipDeviceAttributePciChipId, device)))
        facts.pciChipId = chip & 0xFFFF;
    return Target(std::move(facts));
}

}  // namespace

int deviceOf(void* stream, std::optional<int> otherwise) {
    // The null, legacy and per-thread streams are 0, 1 and 2.
    const bool isDefault = reinterpret_cast<uintptr_t>(stream) <= 2;
    int device = otherwise.value_or(0);
    if (!isDefault) UKD_HIP(hipStreamGetDevice, stream, &device);
    if (isDefault && !otherwise) UKD_HIP(hipGetDevice, &device);
    return device;
}

bool isCapturing(void* stream) {
    int capturing = 0;
    unsigned long long id;
    // The null stream cannot be captured.
    return stream && !failed(hipStreamGetCaptureInfo(stream, &capturing, &id)) && capturing;
}

CurrentDevice::CurrentDevice(int device) : device_(device) {
    UKD_HIP(hipGetDevice, &previous_);
    if (previous_ != device_) UKD_HIP(hipSetDevice, device_);
}

CurrentDevice::~CurrentDevice() {
    if (previous_ != device_) failed(hipSetDevice(previous_));
}

LoadedKernel::~LoadedKernel() { unload(); }

void LoadedKernel::unload() noexcept try {
    if (!module_) return;
    void* const module = std::exchange(module_, nullptr);
    const BesideCaptures relaxed(device_);
    // Unloading does not wait for the module's launches. Freeing does, and unlike synchronizing it ends no capture.
    void* byte = nullptr;
    UKD_HIP(hipMalloc, &byte, 1);
    UKD_HIP(hipFree, byte);
    UKD_HIP(hipModuleUnload, module);
} catch (const std::exception& error) {
    log(Severity::warning, error.what());
}

void LoadedKernel::load(const Launch& launch) {
    const std::lock_guard lock(loading_);
    if (module_) return;
    const auto* object = std::get_if<CodeObject>(&launch.code);
    if (!object && compiled_.empty()) {
        log(Severity::info, join({"compiling ", launch.entry}).c_str());
        compiled_ = compile(std::get<Program>(launch.code), launch.entry);
    }
    signature_ = object ? object->signature : recordedSignature(compiled_, launch.entry);
    const BesideCaptures relaxed(device_);
    void* module = nullptr;
    UKD_HIP(hipModuleLoadData, &module, object ? object->bytes.data() : compiled_.data());
    module_ = module;
    try {
        UKD_HIP(hipModuleGetFunction, &function_, module_, launch.entry);
        UKD_HIP(hipFuncGetAttribute, &maxThreads_, hipFuncAttributeMaxThreadsPerBlock, function_);
        UKD_HIP(hipFuncGetAttribute, &staticSharedBytes_, hipFuncAttributeSharedSizeBytes, function_);
    } catch (...) {
        unload();
        throw;
    }
}

void LoadedKernel::check(const Launch& launch, const Target& target) const {
    const auto refuse = [&](std::initializer_list<Word> cause) {
        fail(Status::internalError, {launch.entry, " ", join(cause)});
    };
    const size_t count = signature_.size() / Parameter::width;
    if (count != launch.arguments.size())
        refuse({"takes ", count, " parameters, but args_signature lists ", launch.arguments.size()});
    for (size_t index = 0; index < count; ++index) {
        const char* field = &signature_[index * Parameter::width];
        const Parameter real{field[0], std::strtoul(field + 1, nullptr, 10)}, given = declared(launch.arguments[index]);
        const bool kindFits = given.kind == real.kind || (real.kind == 'v' && given.kind != 'p');
        if (!kindFits || given.bytes != real.bytes) {
            refuse({"takes ", real.shown(), " as parameter ", index + 1, ", but args_signature passes ",
                    launch.arguments[index].name, ", ", given.shown()});
        }
    }
    const DeviceFacts& facts = target.facts();
    if (const int64_t shared = int64_t{staticSharedBytes_} + launch.sharedMemBytes; shared > facts.ldsSize) {
        refuse({"needs ", shared, " bytes of shared memory (", staticSharedBytes_, " of them static), and ", facts.arch,
                " has ", facts.ldsSize});
    }
    if (const int64_t threads = int64_t{launch.block[0]} * launch.block[1] * launch.block[2]; threads > maxThreads_) {
        refuse({"is launched with ", threads, " threads in a block, and can have ", maxThreads_});
    }
}

void LoadedKernel::enqueue(const Launch& launch, void* stream, void** arguments) const {
    const auto &grid = launch.grid, &block = launch.block;
    UKD_HIP(hipModuleLaunchKernel, function_, grid[0], grid[1], grid[2], block[0], block[1], block[2],
            launch.sharedMemBytes, stream, arguments, nullptr);
}

// The handles own it, so that nothing is left to call HIP at exit, when the runtime may be gone.
std::shared_ptr<Devices> Devices::shared() {
    static std::mutex mutex;
    static std::weak_ptr<Devices> current;
    const std::lock_guard lock(mutex);
    auto devices = current.lock();
    if (!devices) current = devices = std::make_shared<Devices>();
    return devices;
}

const Target& Devices::target(int device) {
    const std::lock_guard lock(mutex_);
    const auto found = targets_.find(device);
    return (found != targets_.end() ? found : targets_.emplace(device, describe(device)).first)->second;
}

std::shared_ptr<LoadedKernel> Devices::kernel(const Launch& launch, int device) {
    std::string key = cacheKey(launch, device);
    // Compiling and unloading are slow, so both happen outside the lock. A plan keeps its kernels past eviction.
    std::shared_ptr<LoadedKernel> kernel, evicted;
    {
        const std::lock_guard lock(mutex_);
        const auto found = std::find_if(recent_.begin(), recent_.end(), [&](auto& each) { return each.first == key; });
        if (found == recent_.end()) {
            recent_.emplace_front(std::move(key), std::make_shared<LoadedKernel>(device));
        } else {
            recent_.splice(recent_.begin(), recent_, found);
        }
        kernel = recent_.front().second;
        if (recent_.size() > mostCachedKernels) {
            evicted = std::move(recent_.back().second);
            recent_.pop_back();
        }
    }
    kernel->load(launch);
    return kernel;
}

}  // namespace ukd::plugin
