// An engine's knobs as hipDNN sees them: written into its details, and read back from a config.
#include <algorithm>
#include <utility>

#include "flatbuffer.h"
#include "plugin.h"

namespace ukd::plugin {
namespace {

// hipDNN's KnobValue. The index is also the tag of that union and of KnobConstraint.
using Setting = std::variant<std::monostate, int64_t, double, std::string>;

constexpr std::string_view globalPrefix = "global.", workspaceLimit = "global.workspace_size_limit";

// A knob in hipDNN's terms.
struct Offer {
    std::string id;
    const char* description;
    Setting preset;
    std::vector<std::pair<Setting, Value>> choices = {};  // Each with what it means. No value leaves the knob unset.
    std::optional<std::array<double, 2>> range = {};
    std::string_view name = {};  // The knob's name in the selection library, or else the relaxation's.
    bool isRelaxation = false;

    const Value* meaning(const Setting& setting) const {
        for (const auto& [choice, value] : choices) {
            if (choice == setting) return &value;
        }
        return nullptr;
    }
};

// hipDNN has no bools or lists, so they are 0 or 1, and text such as "[2,4]".
Setting asSetting(const Value& value) {
    if (const auto* flag = std::get_if<bool>(&value)) return int64_t{*flag};
    if (const auto* whole = std::get_if<int64_t>(&value)) return *whole;
    if (const auto* real = std::get_if<double>(&value)) return *real;
    if (const auto* text = std::get_if<std::string_view>(&value)) return std::string(*text);
    if (const auto* list = std::get_if<Span<int64_t>>(&value)) {
        std::string text;
        for (const int64_t item : *list) text += join({text.empty() ? "" : ",", item});
        return join({"[", text, "]"});
    }
    return {};
}

std::optional<double> asNumber(const Setting& setting) {
    if (const auto* whole = std::get_if<int64_t>(&setting)) return *whole;
    if (const auto* real = std::get_if<double>(&setting)) return *real;
    return {};
}

std::string shown(const Setting& setting) {
    if (const auto* whole = std::get_if<int64_t>(&setting)) return Word(*whole);
    if (const auto* real = std::get_if<double>(&setting)) return Word(*real);
    if (const auto* text = std::get_if<std::string>(&setting)) return join({"\"", text->substr(0, 80), "\""});
    return "nothing";
}

// hipDNN needs a default for every knob, and setting a knob to its default must change nothing. So where there is
// no default, the knob gains a setting that means "unset".
Offer fieldOffer(const Knob& knob, const Value& preset) {
    Offer offer{std::string(knob.name), "Keeps the kernels whose metadata has this value.", asSetting(preset)};
    offer.name = knob.name;
    for (const Value& value : knob.values) offer.choices.emplace_back(asSetting(value), value);
    if (offer.preset.index() == 0) {
        offer.description = "Keeps the kernels whose metadata has this value. The default keeps them all.";
        const Setting like = offer.choices[0].first;
        for (int64_t attempt = 1; offer.preset.index() == 0 || offer.meaning(offer.preset); ++attempt) {
            const Setting spare[] = {{}, -attempt, static_cast<double>(-attempt), std::string(attempt, '*')};
            offer.preset = spare[like.index()];
        }
        offer.choices.emplace(offer.choices.begin(), offer.preset, Value());
    }
    return offer;
}

Offer runtimeOffer(const Knob& knob) {
    const double unset = std::nextafter((*knob.range)[0], -INFINITY);
    const double preset = asNumber(asSetting(knob.defaultValue)).value_or(unset);
    const char* description = "Replaces an attribute of the graph. The default leaves the graph as it is.";
    return {std::string(knob.name), description, std::isnan(preset) ? unset : preset, {}, knob.range, knob.name};
}

// hipDNN's front end passes on only the knobs and values that are declared. So these include what relaxations would
// let in, while the defaults are those of the best kernel that needs none.
std::vector<Offer> offersOf(const Engine& engine, const Graph& graph, const Target& target) {
    if (!engine.isApplicable(graph, target)) fail(Status::notApplicable, {engine.name, " does not apply to the graph"});
    const std::vector<Knob> strict = engine.select(graph, target).knobs();
    const Options relaxed{{}, engine.relaxations, {}};
    std::vector<Offer> offers;
    for (const Knob& knob : relaxed.allow.empty() ? strict : engine.select(graph, target, relaxed).knobs()) {
        if (knob.values.empty()) continue;
        const auto isSame = [&](const Knob& other) { return other.name == knob.name; };
        const auto same = std::find_if(strict.begin(), strict.end(), isSame);
        offers.push_back(fieldOffer(knob, same == strict.end() ? Value() : same->defaultValue));
    }
    for (const Knob& knob : strict) {
        if (knob.range) offers.push_back(runtimeOffer(knob));
    }
    for (const std::string_view name : engine.relaxations) {
        const char* description = "1 allows the kernels that need this relaxation.";
        offers.push_back(
            {join({"allow.", name}), description, int64_t{0}, {{int64_t{0}, {}}, {int64_t{1}, true}}, {}, name, true});
    }
    return offers;
}

Value meaningOf(const Setting& setting, const Offer& offer) {
    if (offer.range) {
        if (setting == offer.preset) return {};
        const auto [low, high] = *offer.range;
        if (const auto number = asNumber(setting); number && low <= *number && *number <= high) return *number;
        fail(Status::invalidValue,
             {"the knob \"", offer.id, "\" takes a number from ", low, " to ", high, ", not ", shown(setting)});
    }
    if (const Value* value = offer.meaning(setting)) return *value;
    std::string choices;
    for (const auto& choice : offer.choices) choices += join({choices.empty() ? "" : ", ", shown(choice.first)});
    fail(Status::invalidValue,
         {"the knob \"", offer.id, "\" takes one of ", choices, " for this graph, not ", shown(setting)});
}

// Writes a FlatBuffer from the front. Each call takes the place that is to point to what it writes.
class Writer {
public:
    static constexpr size_t root = 0, cell = 8;

    // Every field has a cell of its own, with its value in the low bytes. Gives the place of the first.
    size_t table(size_t from, std::initializer_list<int64_t> fields) {
        pad(2, 0);
        const size_t vtable = bytes.size();
        put<uint16_t>(4 + 2 * fields.size());
        put<uint16_t>(4 + cell * fields.size());
        for (size_t slot = 0; slot < fields.size(); ++slot) put<uint16_t>(4 + cell * slot);
        begin(from);
        put<int32_t>(bytes.size() - vtable);
        for (const int64_t field : fields) put(field);
        return bytes.size() - cell * fields.size();
    }

    // Gives the place of the first item. A vector of tables or strings is one of zeros, until each is written.
    template <class T> size_t vector(size_t from, const std::vector<T>& items) {
        begin(from);
        put<uint32_t>(items.size());
        for (const T item : items) put(item);
        return bytes.size() - sizeof(T) * items.size();
    }

    void string(size_t from, std::string_view text) {
        begin(from);
        put<uint32_t>(text.size());
        bytes.append(text).push_back('\0');
    }

    std::string bytes = std::string(4, '\0');

private:
    template <class T> void put(T value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof value); }

    void pad(size_t modulus, size_t remainder) {
        while (bytes.size() % modulus != remainder) bytes.push_back('\0');
    }

    // Everything starts with four bytes, and what follows those is aligned for any type.
    void begin(size_t from) {
        pad(cell, 4);
        const uint32_t offset = bytes.size() - from;
        std::memcpy(&bytes[from], &offset, sizeof offset);
    }
};

int64_t bitsOf(double value) { return flatbuffer::load<int64_t>(reinterpret_cast<const char*>(&value)); }

void writeKnob(Writer& out, size_t from, const Offer& offer) {
    const int64_t tag = offer.preset.index();
    const size_t knob = out.table(from, {0, 0, tag, 0, tag, 0});
    const size_t preset = knob + 3 * Writer::cell, constraint = knob + 5 * Writer::cell;
    out.string(knob, offer.id);
    out.string(knob + Writer::cell, offer.description);
    if (const auto* whole = std::get_if<int64_t>(&offer.preset)) {
        std::vector<int64_t> valid;
        for (const auto& choice : offer.choices) valid.push_back(std::get<int64_t>(choice.first));
        std::sort(valid.begin(), valid.end());
        // With no choices it is the limit on the workspace, which runs from 0 to its default.
        const int64_t low = valid.empty() ? 0 : valid.front(), high = valid.empty() ? *whole : valid.back();
        out.table(preset, {*whole});
        out.vector(out.table(constraint, {low, high, 1, 0}) + 3 * Writer::cell, valid);
    } else if (const auto* real = std::get_if<double>(&offer.preset)) {
        // hipDNN refuses a default outside the range, and has no list of valid floats.
        double low = *real, high = *real;
        if (offer.range) low = std::min(low, (*offer.range)[0]), high = std::max(high, (*offer.range)[1]);
        for (const auto& choice : offer.choices) {
            low = std::min(low, std::get<double>(choice.first)), high = std::max(high, std::get<double>(choice.first));
        }
        out.table(preset, {bitsOf(*real)});
        out.table(constraint, {bitsOf(low), bitsOf(high)});
    } else {
        int64_t longest = 0;
        for (const auto& choice : offer.choices)
            longest = std::max<int64_t>(longest, std::get<std::string>(choice.first).size());
        out.string(out.table(preset, {0}), std::get<std::string>(offer.preset));
        const size_t list = out.table(constraint, {longest, 0}) + Writer::cell;
        size_t item = out.vector(list, std::vector<uint32_t>(offer.choices.size()));
        for (const auto& choice : offer.choices)
            out.string(std::exchange(item, item + 4), std::get<std::string>(choice.first));
    }
}

// hipDNN's numbers for them. Whether kernels are compiled, and what the plugin supports, are not a descriptor's to say.
std::vector<int32_t> behaviorNotes(const Engine& engine) {
    enum { runtimeCompilation, requiresLayoutTransform, supportsGraphCapture, externalLibraryDependency };
    const auto states = [&](std::string_view note) {
        return std::count(engine.behaviorNotes.begin(), engine.behaviorNotes.end(), note) > 0;
    };
    std::vector<int32_t> notes;
    if (engine.hasSources) notes.push_back(runtimeCompilation);
    if (states("requires_layout_transform")) notes.push_back(requiresLayoutTransform);
    notes.push_back(supportsGraphCapture);
    if (states("external_library_dependency")) notes.push_back(externalLibraryDependency);
    return notes;
}

struct Config {
    int64_t engineId;
    std::vector<std::pair<std::string_view, Setting>> settings;
};

Config readConfig(const Data& data) try {
    // Settings can share their text, so a small buffer could otherwise ask for any amount of copying.
    constexpr size_t mostSettings = 1024, longestText = 4096;
    const auto root = flatbuffer::Table::root(data.ptr, data.size);
    const auto settings = root.vector<flatbuffer::Table>(1);
    if (settings.size() > mostSettings) throw Error(join({"it has more than ", mostSettings, " settings"}));
    Config config{root.scalar<int64_t>(0), {}};
    for (size_t index = 0; index < settings.size(); ++index) {
        const flatbuffer::Table setting = settings[index], value = setting.table(2);
        const size_t tag = setting.has(2) ? setting.scalar<uint8_t>(1) : 0;
        auto& [id, read] = config.settings.emplace_back();
        id = setting.string(0);
        if (tag == 1) read = value.scalar<int64_t>(0);
        if (tag == 2) read = value.scalar<double>(0);
        if (tag == 3 && value.string(0).size() > longestText)
            throw Error(join({"a setting is longer than ", longestText, " bytes"}));
        if (tag == 3) read = std::string(value.string(0));
    }
    return config;
} catch (const Error& error) {
    fail(Status::invalidValue, {"the engine config cannot be read: ", error.what()});
}

}  // namespace

const Engine& engineWithId(int64_t id, Status otherwise) {
    for (const Engine& engine : engines()) {
        if (engine.id == id) return engine;
    }
    fail(otherwise, {"no engine has the id ", id});
}

std::string engineDetails(const Engine& engine, const Graph& graph, const Target& target) {
    std::vector<Offer> offers = offersOf(engine, graph, target);
    offers.push_back({std::string(workspaceLimit), "The most workspace that a kernel may need, in bytes.", INT64_MAX});
    Writer out;
    const size_t details = out.table(Writer::root, {engine.id, 0, 0, 0});
    const size_t knobs = out.vector(details + Writer::cell, std::vector<uint32_t>(offers.size()));
    for (size_t index = 0; index < offers.size(); ++index) writeKnob(out, knobs + 4 * index, offers[index]);
    out.vector(details + 2 * Writer::cell, behaviorNotes(engine));
    out.string(details + 3 * Writer::cell, engine.name);
    return std::move(out.bytes);
}

Choice::Choice(const Data& data, const Graph& graph, const Target& target) {
    const Config config = readConfig(data);
    const Engine& engine = engineWithId(config.engineId, Status::invalidValue);
    std::optional<int64_t> maxWorkspace;
    std::vector<Offer> offers;
    std::vector<std::string_view> seen;
    std::string summary;
    for (const auto& [id, setting] : config.settings) {
        const std::string_view brief = id.substr(0, 80);
        if (std::count(seen.begin(), seen.end(), id))
            fail(Status::invalidValue, {"the knob \"", brief, "\" is set twice"});
        if (id == workspaceLimit) {
            const auto* bytes = std::get_if<int64_t>(&setting);
            if (!bytes || *bytes < 0)
                fail(Status::invalidValue, {"the knob \"", id, "\" takes a number of bytes, not ", shown(setting)});
            maxWorkspace = *bytes;
        } else if (id.substr(0, globalPrefix.size()) == globalPrefix) {
            continue;  // hipDNN may send its own knobs to any engine.
        } else {
            if (offers.empty()) offers = offersOf(engine, graph, target);
            const auto offer =
                std::find_if(offers.begin(), offers.end(), [&id = id](auto& each) { return each.id == id; });
            if (offer == offers.end())
                fail(Status::invalidValue, {engine.name, " has no knob \"", brief, "\" for this graph"});
            const Value value = meaningOf(setting, *offer);
            if (value.index() && offer->isRelaxation) allow_.push_back(offer->name);
            if (value.index() && !offer->isRelaxation) knobs_.push_back({offer->name, value});
        }
        seen.push_back(id);
        summary += join({summary.empty() ? "" : ", ", id, " = ", shown(setting)});
    }
    best_ = catalog_.emplace(engine.select(graph, target, {knobs_, allow_, maxWorkspace})).best();
    if (!best_ && summary.empty()) fail(Status::notApplicable, {engine.name, " does not apply to the graph"});
    if (!best_) fail(Status::invalidValue, {"no kernel of ", engine.name, " applies to the graph with ", summary});
}

}  // namespace ukd::plugin
