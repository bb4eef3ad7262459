// What the parts of the engine plugin share. plugin.cpp has the exports.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "element.h"
#include "ukd_select.h"

namespace ukd::plugin {

// hipDNN's own types.
enum class Status : int32_t { success, badParam, invalidValue, internalError, allocFailed, notApplicable };
enum class Severity : int32_t { info, warning, error, fatal, off };
struct Data {
    const void* ptr;
    size_t size;
};
struct Buffer {
    int64_t uid;
    void* ptr;
};

struct Failure : std::runtime_error {
    Failure(Status status, const std::string& message) : std::runtime_error(message), status(status) {}
    Status status;
};

// One piece of a message.
struct Word : std::string {
    Word(const char* text) : std::string(text) {}
    Word(std::string_view text) : std::string(text) {}
    Word(const std::string& text) : std::string(text) {}
    Word(element::Number number);
    template <class T, class = std::enable_if_t<std::is_integral_v<T>>> Word(T whole) : Word(element::Number(whole)) {}
};

std::string join(std::initializer_list<Word> words);
[[noreturn]] void fail(Status status, std::initializer_list<Word> words);
void log(Severity severity, const char* message) noexcept;

// plugin_knobs.cpp

// An EngineDetails buffer. Fails unless the engine applies.
std::string engineDetails(const Engine&, const Graph&, const Target&);

// The best kernel that an EngineConfig buffer leaves. Fails if there is none.
class Choice {
public:
    Choice(const Data& config, const Graph&, const Target&);
    Choice(const Choice&) = delete;

    std::string name() const { return join({catalog_->engine().name, " / ", best_->kernel.name}); }
    int64_t workspaceBytes() const { return catalog_->workspaceBytes(*best_); }
    Recipe recipe() const { return catalog_->recipe(*best_); }

private:
    std::vector<NamedValue> knobs_;
    std::vector<std::string_view> allow_;
    std::optional<Catalog> catalog_;
    std::optional<Candidate> best_;
};

const Engine& engineWithId(int64_t id, Status otherwise);

// plugin_device.cpp

// The device that a stream belongs to. A default stream belongs to none, and gives `otherwise` or the current device.
int deviceOf(void* stream, std::optional<int> otherwise = {});
bool isCapturing(void* stream);

// Makes a device the thread's own, and then restores the caller's.
class CurrentDevice {
public:
    explicit CurrentDevice(int device);
    CurrentDevice(const CurrentDevice&) = delete;
    ~CurrentDevice();

private:
    int device_, previous_;
};

// A kernel on one device. It is unloaded with its last owner, once its launches have finished.
class LoadedKernel {
public:
    explicit LoadedKernel(int device) : device_(device) {}
    ~LoadedKernel();

    // Compiles and loads the code unless that is done. Threads that need the same kernel wait for the first.
    void load(const Launch&);
    // Fails unless the launch fits the kernel as it was compiled.
    void check(const Launch&, const Target&) const;
    void enqueue(const Launch&, void* stream, void** arguments) const;

    std::atomic<bool> captured{false};

private:
    void unload() noexcept;

    const int device_;
    std::mutex loading_;
    std::string compiled_;  // HIP may read the image again, when it first needs a function.
    std::string signature_;
    void* module_ = nullptr;
    void* function_ = nullptr;
    int maxThreads_ = 0, staticSharedBytes_ = 0;
};

// What all live handles share: each device's target, and the kernels that were used last.
class Devices {
public:
    static std::shared_ptr<Devices> shared();

    const Target& target(int device);
    std::shared_ptr<LoadedKernel> kernel(const Launch&, int device);

private:
    std::mutex mutex_;
    std::map<int, Target> targets_;
    std::list<std::pair<std::string, std::shared_ptr<LoadedKernel>>> recent_;
};

// plugin_plan.cpp

// An execution context: one kernel, loaded for one graph on one device. Threads and handles may share it.
class Plan {
public:
    Plan(Recipe, const Graph&, Devices&, int device);

    int64_t workspaceBytes() const { return recipe_.workspaceBytes; }
    void execute(Span<Buffer> buffers, void* workspace, void* stream) const;

    // An axis of more than one element, in bytes. The innermost is the bytes of one element.
    struct Axis {
        int64_t step, last;
        bool operator==(const Axis& other) const { return step == other.step && last == other.last; }
    };

    // A tensor in device memory, or the workspace.
    struct Operand {
        std::optional<int64_t> uid;
        std::string label;
        int64_t bytes, alignment;
        std::vector<Axis> axes;
    };

private:
    // A pass-by-value tensor, as one argument takes it.
    struct HostScalar {
        int64_t uid;
        std::string label;
        element::Reader read;
        ScalarType type;
    };

    // Two operands, of which the first is written.
    struct Hazard {
        size_t written, other;
        bool mayCoincide;
    };

    struct Step {
        std::shared_ptr<LoadedKernel> kernel;
        std::vector<size_t> slots;  // For each argument, where an execution keeps its value.
    };

    size_t slotFor(const Argument&, const std::vector<Tensor>& inputs);
    std::vector<uint64_t> checkedValues(Span<Buffer> buffers, void* workspace) const;

    Recipe recipe_;
    int device_;
    // An execution's slots hold the operands' addresses, then a null pointer, then the scalars.
    std::vector<Operand> operands_;
    std::vector<HostScalar> scalars_;
    std::vector<size_t> copied_;
    std::vector<Hazard> hazards_;
    std::vector<Step> steps_;
};

}  // namespace ukd::plugin
