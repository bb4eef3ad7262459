// ukd-select: what the exported engines offer for a graph, in the form that `ukd select --json` has.
#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>

#include "ukd_select.h"

namespace {

using namespace ukd;
using std::string, std::string_view;

constexpr int no = 1, unusableInput = 2;
constexpr size_t mostBytes = size_t{1} << 30;
constexpr char usage[] = R"(Usage: ukd-select GRAPH.fb TARGET [OPTIONS]

Rank the exported kernels that apply to a graph in hipDNN's binary form, for an arch such as gfx942.

  --knob NAME=VALUE      Set a knob; may be repeated.
  --allow NAME           Also offer kernels with this relaxation; may be repeated.
  --engine NAME          Prefer this engine.
  --max-workspace BYTES  Cap the workspace.
  --by-score             Order engines by their top kernel's score.
  --launches             Also print each candidate's programs, grids and arguments.

The exit status is 0 if a kernel applies, 1 if none does, and 2 for input that cannot be used.
)";

// JSON

string json(string_view text) {
    string quoted = "\"";
    for (const unsigned char letter : text) {
        char escape[8];
        if (letter >= 0x20 && letter != 0x7F && letter != '"' && letter != '\\') quoted += letter;
        else quoted.append(escape, std::snprintf(escape, sizeof escape, letter == '\n' ? "\\n" : "\\u%04x", letter));
    }
    return quoted + '"';
}
string json(std::monostate) { return "null"; }
string json(bool truth) { return truth ? "true" : "false"; }
string json(int64_t number) { return std::to_string(number); }
string json(uint32_t number) { return std::to_string(number); }
string json(double number) {
    char digits[32];
    const string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
    return !std::isfinite(number) ? "null" : text.find_first_of(".e") == text.npos ? text + ".0" : text;
}
string json(Span<int64_t>);
string json(const Value& value) {
    return std::visit([](const auto& each) { return json(each); }, value);
}
template <class T> string json(const std::optional<T>& value) { return value ? json(*value) : "null"; }

template <class Items, class Show> string joined(const Items& items, Show show, const char* comma = ", ") {
    string text;
    for (const auto& item : items) text.append(text.empty() ? "" : comma).append(show(item));
    return text;
}
template <class Items> string array(const Items& items) {
    return "[" + joined(items, [](const auto& item) { return json(item); }) + "]";
}
string json(Span<int64_t> items) { return array(items); }
string member(string_view name, const string& value) { return json(name) + ": " + value; }
string object(std::initializer_list<std::pair<string_view, string>> members) {
    return "{" + joined(members, [](const auto& each) { return member(each.first, each.second); }) + "}";
}

string shownArgument(const Argument& argument) {
    constexpr string_view kinds[] =
        {"pointer", "workspace", "prepared", "scalar", "runtime_scalar", "tensor_map", "sides"};
    const auto hex = [](uint8_t byte) { return string{"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]}; };
    return object({{"name", json(argument.name)},
                   {"kind", json(kinds[int(argument.kind)])},
                   {"uid", json(argument.uid)},
                   {"bytes", '"' + joined(argument.bytes, hex, "") + '"'},
                   {"parts", "[" + joined(argument.parts, shownArgument) + "]"}});
}

string shownLaunch(const Launch& launch) {
    const Program* program = std::get_if<Program>(&launch.code);
    const auto option = [](string_view text) { return json(text); };
    return object({{"entry", json(string_view(launch.entry))},
                   {"program", program ? json(string_view(program->main)) : "null"},
                   {"options", program ? "[" + joined(program->options, option) + "]" : "null"},
                   {"grid", array(launch.grid)},
                   {"block", array(launch.block)},
                   {"shared_mem_bytes", json(launch.sharedMemBytes)},
                   {"arguments", "[" + joined(launch.arguments, shownArgument) + "]"}});
}

string shownCandidate(const Catalog& catalog, const Candidate& candidate, bool withLaunches) {
    const Kernel& kernel = candidate.kernel;
    const auto field = [](const NamedValue& each) { return member(each.name, json(each.value)); };
    string text = object({{"engine", json(string_view(catalog.engine().name))},
                          {"kernel", json(kernel.name)},
                          {"id", json(kernel.id)},
                          {"score", json(candidate.score)},
                          {"workspace_bytes", json(catalog.workspaceBytes(candidate))},
                          {"metadata", "{" + joined(catalog.engine().metadata(kernel), field) + "}"},
                          {"relaxations", array(kernel.relaxations)}});
    if (!withLaunches) return text;
    const Recipe recipe = catalog.recipe(candidate);
    const auto pair = [](const InPlace& each) { return array(std::array{each.output, each.input}); };
    return text.insert(text.size() - 1, ", " + member("launches", "[" + joined(recipe.launches, shownLaunch) + "]") +
                                            ", " + member("in_place", "[" + joined(recipe.inPlace, pair) + "]") +
                                            ", " + member("preparing", json(int64_t(recipe.preparing))) +
                                            ", " + member("prepared_bytes", json(recipe.preparedBytes)));
}

string shownKnob(const Knob& knob) {
    return member(knob.name, object({{"default", json(knob.defaultValue)}, {"values", array(knob.values)},
                                     {"range", knob.range ? array(*knob.range) : "null"}}));
}

// Arguments

template <class T> std::optional<T> number(string_view text) {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// A value is JSON where it can be, and text otherwise. `lists` keeps the items of a list.
Value parsed(string_view text, std::deque<std::vector<int64_t>>& lists) {
    if (text == "null") return {};
    if (text == "true" || text == "false") return text == "true";
    if (const auto whole = number<int64_t>(text)) return *whole;
    if (const auto real = number<double>(text); real && std::isfinite(*real)) return *real;
    if (text.size() < 2) return text;
    string_view inside = text.substr(1, text.size() - 2);
    if (text.front() == '"' && text.back() == '"') return inside;
    if (text.front() != '[' || text.back() != ']') return text;
    std::vector<int64_t>& items = lists.emplace_back();
    for (size_t start; (start = inside.find_first_not_of(", ")) != inside.npos;) {
        const string_view item = inside.substr(start, inside.find_first_of(", ", start) - start);
        if (!number<int64_t>(item)) return text;
        items.push_back(*number<int64_t>(item)), inside.remove_prefix(start + item.size());
    }
    return Span<int64_t>(items);
}

std::vector<char> contentsOf(const string& path) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
    std::vector<char> bytes;
    char block[1 << 14];
    while (file && !std::feof(file.get()) && !std::ferror(file.get()) && bytes.size() < mostBytes) {
        bytes.insert(bytes.end(), block, block + std::fread(block, 1, sizeof block, file.get()));
    }
    if (!file || std::ferror(file.get())) throw Error(path + ": cannot be read: " + std::strerror(errno));
    return bytes;
}

Graph graphIn(const string& path, const std::vector<char>& bytes) {
    try {
        return Graph(bytes.data(), bytes.size());
    } catch (const Error& error) {
        const bool isJson = !bytes.empty() && bytes[0] == '{';
        throw Error(path + ": " + (isJson ? "this is JSON; `ukd convert` writes the binary form" : error.what()));
    }
}

const Engine* engineNamed(string_view name) {
    for (const Engine& engine : engines()) {
        if (engine.name == name) return &engine;
    }
    throw Error("no engine " + json(name) + " was exported");
}

int run(char** arguments) {
    std::vector<string> places;
    std::vector<NamedValue> knobs;
    std::vector<string_view> allow;
    std::deque<std::vector<int64_t>> lists;
    Options options;
    const Engine* preferred = nullptr;
    EngineOrder order = EngineOrder::estimate;
    bool withLaunches = false;
    while (*arguments) {
        // An option's value is the next argument, or else follows "=".
        const string_view whole = *arguments++;
        const size_t equals = whole.substr(0, 2) == "--" ? whole.find('=') : whole.npos;
        const string word(whole.substr(0, equals));
        const auto value = [&]() -> string_view {
            if (equals != whole.npos) return whole.substr(equals + 1);
            return *arguments ? *arguments++ : throw Error(word + " needs a value");
        };
        if (word == "-h" || word == "--help") {
            return std::fputs(usage, stdout), 0;
        } else if (word == "--knob") {
            const string_view setting = value(), name = setting.substr(0, setting.find('='));
            if (name == setting) throw Error("expected NAME=VALUE, found " + json(setting));
            knobs.erase(std::remove_if(knobs.begin(), knobs.end(), [&](auto& old) { return old.name == name; }),
                        knobs.end());
            knobs.push_back({name, parsed(setting.substr(name.size() + 1), lists)});
        } else if (word == "--max-workspace") {
            options.maxWorkspace = number<int64_t>(value());
            if (options.maxWorkspace.value_or(-1) < 0) throw Error("--max-workspace takes a number of bytes");
        } else if (word == "--allow") allow.push_back(value());
        else if (word == "--engine") preferred = engineNamed(value());
        else if (whole == "--by-score") order = EngineOrder::score;
        else if (whole == "--launches") withLaunches = true;
        else if (word.compare(0, 2, "--")) places.push_back(word);
        else if (whole != "--json") throw Error("there is no option " + json(whole));
    }
    if (places.size() != 2) return std::fputs(usage, stderr), unusableInput;
    options.knobs = knobs, options.allow = allow;

    const std::vector<char> bytes = contentsOf(places[0]);
    const Graph graph = graphIn(places[0], bytes);
    const Target target = Target::named(places[1]);
    const std::vector<Catalog> catalogs = select(graph, target, options, preferred, order);
    const string candidates = joined(catalogs, [&](const Catalog& catalog) {
        const auto line = [&](const Candidate& each) { return "\n    " + shownCandidate(catalog, each, withLaunches); };
        return joined(catalog.candidates(), line, ",");
    }, ",");
    const auto line = [](const Knob& knob) { return "\n    " + shownKnob(knob); };
    const string leading = catalogs.empty() ? "" : joined(catalogs[0].knobs(), line, ",");
    std::printf("{\n  \"candidates\": [%s\n  ],\n  \"knobs\": {%s\n  }\n}\n", candidates.c_str(), leading.c_str());
    if (std::fflush(stdout)) throw Error(string("the answer cannot be written: ") + std::strerror(errno));
    return catalogs.empty() ? no : 0;
}

}  // namespace

int main(int count, char** arguments) {
    try {
        return run(arguments + (count > 0));
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return unusableInput;
    }
}
