// Works out a chosen kernel's programs and launches.
#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "select/selection.h"

namespace ukd::core {

namespace {

// A `float` where one holds the value exactly, so that it does not widen the arithmetic around it.
std::string floatLiteral(double value) {
    char text[64];
    if (!std::isfinite(value)) {
        const uint32_t bits = (std::signbit(value) ? 0x80000000 : 0) | (std::isnan(value) ? 0x7fc00000 : 0x7f800000);
        std::snprintf(text, sizeof text, "__builtin_bit_cast(float, 0x%08" PRIx32 "u)", bits);
        return text;
    }
    // "%a" would take its point from the host's locale.
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    const int stored = bits >> 52 & 0x7FF, exponent = stored ? stored - 1023 : value ? -1022 : 0;
    std::snprintf(text, sizeof text, "(%s0x%d.%0*" PRIx64 "p%+d%s)", bits >> 63 ? "-" : "", stored != 0, value ? 13 : 1,
                  bits << 12 >> 12, exponent, float(value) == value ? "f" : "");
    return text;
}

std::string literal(Any value) {
    if (value.kind == Any::real) return floatLiteral(value.fraction);
    if (const Text word = as<Text>(value)) {
        if (!word->mayBeCode) throw Error("a define's text may hold only names, numbers, brackets and operators");
        return std::string(word->text);
    }
    if (value.kind != Any::array) {
        // The most negative value has no literal: its magnitude does not fit.
        return value.number == INT64_MIN ? "(-9223372036854775807 - 1)" : std::to_string(value.number);
    }
    std::string items;
    for (int64_t item : as<Array>(value)) items.append(items.empty() ? "" : ", ").append(literal(Int(item)));
    return items;
}

bool runsOn(const BuiltObject& built, const Target::Impl& target) {
    for (std::string_view feature : built.clashes) {
        if (target.facts.arch.find(feature) != feature.npos) return false;
    }
    return built.archs.empty() || std::count(built.archs.begin(), built.archs.end(), target.arch.text);
}

class RecipeWriter final : public Launcher {
public:
    RecipeWriter(const Query& query, Scope& scope, uint32_t kernel) : query_(query), scope_(scope), kernel_(kernel) {}

    void launch(size_t index, std::array<Int, 3> grid, std::array<Int, 3> block, Int sharedMemBytes) override {
        const uint32_t* code = query_.engine.code + query_.engine.codeStarts[kernel_];
        while (index--) code += 2 + code[1];
        const Source& source = query_.engine.sources[code[0]];
        Launch& launch = recipe.launches.emplace_back();
        if (source.programs.empty()) launch.code = object(source);
        else launch.code = program(source, {code + 2, code[1]});
        launch.entry = source.entry, launch.sharedMemBytes = sharedMemBytes.value;
        for (size_t axis = 0; axis < 3; ++axis)
            launch.grid[axis] = grid[axis].value, launch.block[axis] = block[axis].value;
    }

    void pointer(std::string_view name, Int uid) override { pass(name, Argument::Kind::pointer, {}, uid); }
    void workspace(std::string_view name) override { pass(name, Argument::Kind::workspace, {}, {}); }
    void prepared(std::string_view name) override { pass(name, Argument::Kind::prepared, {}, {}); }
    void prepares() override { ++recipe.preparing; }
    void preparedBytes(Int size) override { recipe.preparedBytes = size.value; }

    void tensorMap(std::string_view name, Int uid, std::initializer_list<Any> arrays,
                   std::initializer_list<Any> numbers) override {
        std::string& bytes = pass(name, Argument::Kind::tensorMap, ScalarType::i64, uid).bytes;
        const auto append = [&](int64_t word) { bytes.append(reinterpret_cast<const char*>(&word), sizeof word); };
        for (const Any& array : arrays) {
            const size_t end = bytes.size() + 5 * sizeof(int64_t);
            for (int64_t item : as<Array>(array)) append(item);
            bytes.resize(end);
        }
        for (const Any& each : numbers) append(each.number);
    }

    void tail(std::string_view name, NodeRef bound) override {
        std::vector<Argument>& parts = pass(name, Argument::Kind::sides, {}, {}).parts;
        for (TensorRef side : tailOf(bound)->passed) {
            const bool isValue = isTrue(side->is_runtime_pass_by_value);
            const auto kind = isValue ? Argument::Kind::runtimeScalar : Argument::Kind::pointer;
            parts.push_back({"side", kind, ScalarType::f32, side->uid.value, {}});
        }
    }

    void scalar(std::string_view name, ScalarType type, Any value, Int uid, size_t length) override {
        std::string& bytes =
            pass(name, uid.known ? Argument::Kind::runtimeScalar : Argument::Kind::scalar, type, uid).bytes;
        const size_t size = type == ScalarType::i64 ? 8 : 4;
        // The machine is little-endian, so a narrower integer is the start of a wider one.
        const auto append = [&](const auto& number) { bytes.append(reinterpret_cast<const char*>(&number), size); };
        if (uid.known) return;
        if (type == ScalarType::f32) {
            const float number = value.kind == Any::boolean ? value.number : asFloat(value).value;
            bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
        } else if (length) {
            for (int64_t item : as<Array>(value)) append(item);
            bytes.resize(length * size);
        } else {
            append(value.number);
        }
    }

    void inPlace(Int output, Int input) override {
        if (areKnown(output, input)) recipe.inPlace.push_back({output.value, input.value});
    }

    Recipe recipe;

private:
    Argument& pass(std::string_view name, Argument::Kind kind, ScalarType type, Int uid) {
        const auto tensor = uid.known ? std::optional(uid.value) : std::nullopt;
        return recipe.launches.back().arguments.emplace_back(Argument{name, kind, type, tensor, {}});
    }

    CodeObject object(const Source& source) const {
        const std::string& arch = query_.target.facts.arch;
        std::string archs;
        for (const BuiltObject& built : source.objects) {
            if (runsOn(built, query_.target)) return built.object;
            archs.append(archs.empty() ? "" : ", ").append(built.builtFor);
        }
        throw Error("the code object was compiled for " + archs + ", and cannot run on " + arch);
    }

    Program program(const Source& source, Indices defines) const {
        const KnownTarget& target = *query_.target.known;
        if (target.backend == cpu) throw Error("an exported kernel is for a GPU, and has no program for the cpu");
        const Assembled& assembled = source.programs[target.backend];
        Program program{std::string(assembled.head), assembled.headers, {}};
        for (uint32_t index : defines) {
            const auto& [text, valueOf] = query_.engine.defines[index];
            if (!valueOf) {
                program.main.append(text);
            } else if (const Any value = valueOf(scope_); isKnown(value)) {
                program.main.append("#define ").append(text).append(" ").append(literal(value)).append("\n");
            }
        }
        program.main.append(assembled.tail);
        for (std::string_view option : target.options) {
            std::string& text = program.options.emplace_back(option);
            if (const size_t hole = text.find("{arch}"); hole != text.npos)
                text.replace(hole, 6, query_.target.facts.arch);
        }
        for (std::string_view flag : assembled.flags) program.options.emplace_back(flag);
        return program;
    }

    const Query& query_;
    Scope& scope_;
    const uint32_t kernel_;
};

}  // namespace

Recipe makeRecipe(const Query& query, const Pack& pack, Scope& scope, uint32_t kernel) {
    if (query.graph.writesNothing) return {};
    RecipeWriter writer(query, scope, kernel);
    pack.launches(scope, writer);
    writer.recipe.workspaceBytes = pack.workspaceBytes(scope).value;
    return std::move(writer.recipe);
}

}  // namespace ukd::core
