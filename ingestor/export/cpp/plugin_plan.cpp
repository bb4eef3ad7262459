// An execution context, and the checks that stand between a caller's pointers and a launch.
#include <algorithm>
#include <numeric>

#include "plugin.h"

namespace ukd::plugin {
namespace {

using Axis = Plan::Axis;
using Operand = Plan::Operand;

constexpr int64_t workspaceAlignment = 16;
// No device has as much, and sums of two such sizes cannot overflow.
constexpr int64_t mostBytes = int64_t{1} << 60;
// Limits on the search for a byte that two views share.
constexpr int mostWork = 100'000;
constexpr size_t mostAxes = 64;

std::string labelOf(const Tensor& tensor) {
    if (tensor.name.empty()) return join({"tensor ", tensor.uid});
    return join({"tensor \"", tensor.name.substr(0, 80), "\" (uid ", tensor.uid, ")"});
}

Operand operandFor(const Tensor& tensor) {
    if (std::count(tensor.dims.begin(), tensor.dims.end(), 0)) return {tensor.uid, labelOf(tensor), 0, 1, {}};
    const int64_t width = std::max<int64_t>(tensor.elementBytes, 1);
    const int64_t alignment = std::lcm(std::clamp<int64_t>(tensor.alignment, 1, mostBytes / 8), width);
    Operand operand{tensor.uid, labelOf(tensor), width, alignment, {}};
    for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
        const int64_t last = tensor.dims[axis] - 1;
        if (last == 0) continue;
        // No launch takes a tensor with a negative stride, so its direction does not matter.
        const element::Number step = std::abs(static_cast<element::Number>(tensor.strides[axis])) * width;
        if (operand.bytes + step * last > mostBytes)
            fail(Status::invalidValue, {operand.label, " is too large to address"});
        operand.axes.push_back({static_cast<int64_t>(step), last});
        operand.bytes += operand.axes.back().step * last;
    }
    operand.axes.push_back({1, width - 1});
    return operand;
}

// Whether steps along the axes, which are in falling order, can add up to `distance`. Running out of `work` says yes.
bool reaches(Span<Axis> axes, int64_t distance, int& work) {
    if (axes.empty()) return distance == 0;
    const Span<Axis> rest(axes.data() + 1, axes.size() - 1);
    const auto [step, last] = axes[0];
    int64_t reach = 0, divisor = step;
    for (const Axis& axis : rest) reach += axis.step * axis.last, divisor = std::gcd(divisor, axis.step);
    if (distance % divisor) return false;
    for (int64_t taken = std::min(last, distance / step); taken >= 0 && distance - taken * step <= reach; --taken) {
        if (--work < 0 || reaches(rest, distance - taken * step, work)) return true;
    }
    return false;
}

// Whether two operands share a byte, when the second starts `distance` bytes after the first. Views that interleave,
// such as two ranges of channels of one tensor, do not. When that is too hard to prove, they are taken to.
bool overlap(const Operand& first, const Operand& second, int64_t distance) {
    if (distance <= -second.bytes || distance >= first.bytes) return false;
    std::map<int64_t, int64_t, std::greater<>> merged;
    for (const Operand* operand : {&first, &second}) {
        for (const Axis& axis : operand->axes) {
            if (axis.step && axis.last) merged[axis.step] += axis.last;
        }
    }
    if (merged.size() > mostAxes) return true;
    std::vector<Axis> axes;
    for (const auto& [step, last] : merged) axes.push_back({step, last});
    // They meet if a walk forward from the first one's start and a walk back from the second one's end do.
    int work = mostWork;
    return reaches(axes, distance + second.bytes - 1, work);
}

const void* pointerFor(int64_t uid, Span<Buffer> buffers) {
    for (const Buffer& buffer : buffers) {
        if (buffer.uid == uid) return buffer.ptr;
    }
    return nullptr;
}

// A number in the low bytes of a slot, if the type holds it.
std::optional<uint64_t> packed(element::Number number, ScalarType type) {
    if (type == ScalarType::f32) {
        const float rounded = number;
        if (std::isinf(rounded) && !std::isinf(number)) return {};
        return flatbuffer::load<uint32_t>(reinterpret_cast<const char*>(&rounded));
    }
    const int64_t low = type == ScalarType::i32 ? INT32_MIN : type == ScalarType::u32 ? 0 : INT64_MIN;
    const int64_t high = type == ScalarType::i32 ? INT32_MAX : type == ScalarType::u32 ? UINT32_MAX : INT64_MAX;
    if (!(low <= number && number <= high) || number != std::floor(number)) return {};
    return static_cast<int64_t>(number);
}

}  // namespace

Plan::Plan(Recipe recipe, const Graph& graph, Devices& devices, int device)
    : recipe_(std::move(recipe)), device_(device) {
    const int64_t scratch = recipe_.workspaceBytes;
    if (scratch > mostBytes) fail(Status::invalidValue, {"the workspace is too large to address"});
    operands_.push_back({{}, "the workspace", scratch, scratch ? workspaceAlignment : 1, {{1, scratch - 1}}});
    for (const Tensor& output : graph.outputs()) operands_.push_back(operandFor(output));
    const size_t written = operands_.size();
    const std::vector<Tensor> inputs = graph.inputs();
    for (const Tensor& input : inputs) {
        if (!input.isRuntimePassByValue) operands_.push_back(operandFor(input));
    }
    for (size_t first = 0; first < written; ++first) {
        for (size_t second = first + 1; second < operands_.size(); ++second) {
            const Operand &output = operands_[first], &other = operands_[second];
            const auto isPair = [&](const InPlace& pair) {
                return pair.output == output.uid && pair.input == other.uid;
            };
            // From one address, each element of the output must lie exactly on that element of the input.
            const bool mayCoincide =
                output.axes == other.axes && std::any_of(recipe_.inPlace.begin(), recipe_.inPlace.end(), isPair);
            if (output.bytes && other.bytes) hazards_.push_back({first, second, mayCoincide});
        }
    }
    for (const Launch& launch : recipe_.launches) {
        Step& step = steps_.emplace_back(Step{devices.kernel(launch, device), {}});
        step.kernel->check(launch, devices.target(device));
        for (const Argument& argument : launch.arguments) step.slots.push_back(slotFor(argument, inputs));
    }
    // A tail's side inputs must lie together, so they are copied to the end of the values.
    std::vector<std::pair<size_t*, size_t>> starts;
    for (size_t index = 0; index < steps_.size(); ++index) {
        size_t* slot = steps_[index].slots.data();
        for (const Argument& argument : recipe_.launches[index].arguments) {
            if (!argument.parts.empty()) starts.emplace_back(slot, copied_.size());
            for (const Argument& part : argument.parts) copied_.push_back(slotFor(part, inputs));
            ++slot;
        }
    }
    for (const auto& [slot, start] : starts) *slot = operands_.size() + 1 + scalars_.size() + start;
}

size_t Plan::slotFor(const Argument& argument, const std::vector<Tensor>& inputs) {
    if (argument.kind == Argument::Kind::workspace) return 0;
    if (!argument.uid) return operands_.size();
    if (argument.kind == Argument::Kind::pointer) {
        for (size_t slot = 0; slot < operands_.size(); ++slot) {
            if (operands_[slot].uid == argument.uid) return slot;
        }
    }
    for (const Tensor& input : inputs) {
        const element::Reader read = element::readerFor(input.dtype);
        if (input.uid != argument.uid || argument.kind != Argument::Kind::runtimeScalar || !read) continue;
        scalars_.push_back({input.uid, labelOf(input), read, argument.type});
        return operands_.size() + scalars_.size();
    }
    fail(Status::invalidValue,
         {"the argument ", argument.name, " takes tensor ", *argument.uid, ", which no caller can give"});
}

std::vector<uint64_t> Plan::checkedValues(Span<Buffer> buffers, void* workspace) const {
    std::vector<uint64_t> values;
    values.reserve(operands_.size() + 1 + scalars_.size() + copied_.size());
    for (const Operand& operand : operands_) {
        const auto address = reinterpret_cast<uintptr_t>(operand.uid ? pointerFor(*operand.uid, buffers) : workspace);
        if (!address && operand.bytes) fail(Status::invalidValue, {operand.label, " has no memory"});
        if (address % operand.alignment) {
            fail(Status::invalidValue,
                 {operand.label, " is aligned to ", address & -address, " bytes; the plan needs ", operand.alignment});
        }
        values.push_back(address);
    }
    for (const auto& [written, other, mayCoincide] : hazards_) {
        const int64_t distance = values[other] - values[written];
        if ((distance || !mayCoincide) && overlap(operands_[written], operands_[other], distance)) {
            fail(Status::invalidValue, {operands_[written].label, " overlaps ", operands_[other].label,
                                        ", which this kernel does not allow"});
        }
    }
    values.push_back(0);
    for (const HostScalar& scalar : scalars_) {
        const auto* host = static_cast<const char*>(pointerFor(scalar.uid, buffers));
        if (!host) fail(Status::invalidValue, {scalar.label, " is passed by value, and has no pointer to its value"});
        const auto value = packed(scalar.read(host), scalar.type);
        constexpr const char* names[] = {"i32", "u32", "i64", "f32"};
        if (!value) {
            fail(Status::invalidValue, {scalar.label, " must be a number that fits ",
                                        names[static_cast<int>(scalar.type)], ", not ", scalar.read(host)});
        }
        values.push_back(*value);
    }
    for (size_t slot : copied_) values.push_back(values[slot]);
    return values;
}

void Plan::execute(Span<Buffer> buffers, void* workspace, void* stream) const {
    std::vector<uint64_t> values = checkedValues(buffers, workspace);
    if (const int device = deviceOf(stream, device_); device != device_) {
        fail(Status::invalidValue, {"the stream is on device ", device, "; the plan runs on device ", device_});
    }
    const CurrentDevice current(device_);
    const bool capturing = isCapturing(stream);
    // hipDNN cannot say that a tensor is constant, so every execution prepares.
    uint64_t prepared = values[0] + recipe_.workspaceBytes - recipe_.preparedBytes;
    std::vector<void*> arguments;
    for (size_t index = 0; index < steps_.size(); ++index) {
        const Launch& launch = recipe_.launches[index];
        const auto& [kernel, slots] = steps_[index];
        // A graph may be replayed at any time after its capture, so its kernels gain an owner that never lets go.
        if (capturing && !kernel->captured.exchange(true)) new std::shared_ptr<LoadedKernel>(kernel);
        arguments.resize(slots.size() + 1);
        for (size_t place = 0; place < slots.size(); ++place) {
            const Argument& argument = launch.arguments[place];
            arguments[place] = &values[slots[place]];
            if (argument.kind == Argument::Kind::prepared) arguments[place] = &prepared;
            if (argument.kind == Argument::Kind::scalar) arguments[place] = const_cast<char*>(argument.bytes.data());
        }
        kernel->enqueue(launch, stream, arguments.data());
    }
}

}  // namespace ukd::plugin
