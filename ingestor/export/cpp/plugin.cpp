// The exports of a hipDNN engine plugin, as of engine API 1.4.0.
#include "plugin.h"

#include <algorithm>
#include <cstdio>

namespace ukd::plugin {
namespace {

using LogCallback = void (*)(Severity, const char*);

std::atomic<LogCallback> logCallback{nullptr};
std::atomic<Severity> logLevel{Severity::info};
thread_local char lastError[2048];

struct Handle {
    const std::shared_ptr<Devices> devices = Devices::shared();
    std::atomic<void*> stream{nullptr};

    const Target& target() const { return devices->target(deviceOf(stream)); }
};

template <class T> T& need(T* pointer, const char* name) {
    if (!pointer) fail(Status::badParam, {name, " is null"});
    return *pointer;
}

Status report(Status status, const char* message) noexcept {
    std::snprintf(lastError, sizeof lastError, "%s", message);
    log(Severity::error, message);
    return status;
}

// Call it while handling an exception.
Status reportException() noexcept {
    try {
        throw;
    } catch (const Failure& failure) {
        return report(failure.status, failure.what());
    } catch (const Error& error) {
        return report(Status::invalidValue, error.what());
    } catch (const std::bad_alloc&) {
        return report(Status::allocFailed, "out of memory");
    } catch (const std::exception& error) {
        return report(Status::internalError, error.what());
    } catch (...) {
        return report(Status::internalError, "an unknown exception was thrown");
    }
}

template <class Body> Status guarded(Body body) noexcept {
    try {
        body();
        return Status::success;
    } catch (...) {
        return reportException();
    }
}

Graph readGraph(const Data* graph) {
    const Data& data = need(graph, "the graph");
    try {
        return Graph(data.ptr, data.size);
    } catch (const Error& error) {
        fail(Status::invalidValue, {"the graph cannot be read: ", error.what()});
    }
}

Status giveText(const char** answer, const char* text) {
    return guarded([&] { need(answer, "the place for the answer") = text; });
}

}  // namespace

Word::Word(element::Number number) {
    char digits[40];
    // Whole numbers are written in full, and others with the digits that a double keeps.
    std::snprintf(digits, sizeof digits, "%.*Lg", number == std::floor(number) ? 20 : 15, number);
    assign(digits);
}

std::string join(std::initializer_list<Word> words) {
    std::string text;
    for (const Word& word : words) text += word;
    return text;
}

void fail(Status status, std::initializer_list<Word> words) { throw Failure(status, join(words)); }

void log(Severity severity, const char* message) noexcept try {
    const LogCallback callback = logCallback;
    if (callback && severity >= logLevel) callback(severity, join({"[" UKD_PLUGIN_NAME "] ", message}).c_str());
} catch (...) {
    // A message that cannot be logged is no reason to fail a call.
}

#pragma GCC visibility push(default)
extern "C" {

Status hipdnnPluginGetName(const char** name) { return giveText(name, UKD_PLUGIN_NAME); }
Status hipdnnPluginGetVersion(const char** text) { return giveText(text, version()); }
Status hipdnnPluginGetApiVersion(const char** text) { return giveText(text, "1.4.0"); }

Status hipdnnPluginGetType(int32_t* type) {
    constexpr int32_t enginePlugin = 1;
    return guarded([&] { need(type, "the place for the type") = enginePlugin; });
}

void hipdnnPluginGetLastErrorString(const char** message) {
    if (message) *message = lastError;
}

Status hipdnnPluginSetLoggingCallback(LogCallback callback) {
    return guarded([&] { logCallback = need(callback, "the callback"); });
}

Status hipdnnPluginSetLogLevel(Severity level) {
    return guarded([&] { logLevel = level; });
}

Status hipdnnEnginePluginGetAllEngineIds(int64_t* ids, uint32_t capacity, uint32_t* count) {
    return guarded([&] {
        const uint32_t total = engines().size(), written = std::min(capacity, total);
        if (capacity) need(ids, "the list of ids");
        need(count, "the place for the count") = capacity ? written : total;
        for (uint32_t index = 0; index < written; ++index) ids[index] = engines()[index].id;
    });
}

Status hipdnnEnginePluginGetEngineName(int64_t id, const char** name) {
    return guarded([&] { need(name, "the place for the name") = engineWithId(id, Status::notApplicable).name; });
}

Status hipdnnEnginePluginCreate(Handle** handle) {
    return guarded([&] {
        Handle*& made = need(handle, "the place for the handle");
        made = new Handle;
    });
}

Status hipdnnEnginePluginDestroy(Handle* handle) {
    return guarded([&] { delete &need(handle, "the handle"); });
}

Status hipdnnEnginePluginSetStream(Handle* handle, void* stream) {
    return guarded([&] { need(handle, "the handle").stream = stream; });
}

Status hipdnnEnginePluginGetApplicableEngineIds(Handle* handle, const Data* graph, int64_t* ids, uint32_t capacity,
                                                uint32_t* count) {
    return guarded([&] {
        need(handle, "the handle");
        need(graph, "the graph");
        if (capacity) need(ids, "the list of ids");
        need(count, "the place for the count") = 0;
        // A failure here would end hipDNN's query of every other plugin, so it is logged and the graph is declined.
        guarded([&] {
            const Graph read = readGraph(graph);
            const Target& target = handle->target();
            uint32_t found = 0;
            for (const Engine& engine : engines()) {
                if (!engine.isApplicable(read, target)) continue;
                if (found < capacity) ids[found] = engine.id;
                ++found;
            }
            *count = found;
        });
    });
}

Status hipdnnEnginePluginGetEngineDetails(Handle* handle, int64_t id, const Data* graph, Data* details) {
    return guarded([&] {
        need(details, "the place for the details");
        const Target& target = need(handle, "the handle").target();
        const std::string bytes = engineDetails(engineWithId(id, Status::invalidValue), readGraph(graph), target);
        *details = {std::memcpy(new char[bytes.size()], bytes.data(), bytes.size()), bytes.size()};
    });
}

Status hipdnnEnginePluginDestroyEngineDetails(Handle*, Data* details) {
    return guarded([&] {
        delete[] &need(static_cast<const char*>(need(details, "the details").ptr), "the details' buffer");
        *details = {};
    });
}

Status hipdnnEnginePluginGetWorkspaceSize(Handle* handle, const Data* config, const Data* graph, size_t* bytes) {
    return guarded([&] {
        need(bytes, "the place for the size");
        const Graph read = readGraph(graph);
        *bytes = Choice(need(config, "the config"), read, need(handle, "the handle").target()).workspaceBytes();
    });
}

Status hipdnnEnginePluginCreateExecutionContext(Handle* handle, const Data* config, const Data* graph, Plan** plan) {
    return guarded([&] {
        need(plan, "the place for the context");
        const int device = deviceOf(need(handle, "the handle").stream);
        const Graph read = readGraph(graph);
        const Choice choice(need(config, "the config"), read, handle->devices->target(device));
        log(Severity::info, join({"selected ", choice.name()}).c_str());
        try {
            *plan = new Plan(choice.recipe(), read, *handle->devices, device);
        } catch (const Failure& failure) {
            fail(failure.status, {choice.name(), ": ", failure.what()});
        }
    });
}

Status hipdnnEnginePluginDestroyExecutionContext(Handle*, Plan* plan) {
    return guarded([&] { delete &need(plan, "the context"); });
}

Status hipdnnEnginePluginGetWorkspaceSizeFromExecutionContext(Handle*, Plan* plan, size_t* bytes) {
    return guarded([&] { need(bytes, "the place for the size") = need(plan, "the context").workspaceBytes(); });
}

Status hipdnnEnginePluginExecuteOpGraph(Handle* handle, Plan* plan, void* workspace, const Buffer* buffers,
                                        uint32_t count) {
    return guarded([&] {
        if (count) need(buffers, "the list of buffers");
        need(plan, "the context").execute({buffers, count}, workspace, need(handle, "the handle").stream);
    });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace ukd::plugin
