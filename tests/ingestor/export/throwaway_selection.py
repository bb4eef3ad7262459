"""DELETE THIS FILE once `ukd export` writes the selection library. Only `building.export` refers to it.

It implements ukd_select.h by asking the Python library of the same process, so that the plugin can be tested alone.
"""

import ast
import ctypes
import os
import shutil
import threading
from importlib import import_module
from importlib.metadata import version

from ingestor.backends.code_object import read_code_object
from ingestor.backends.program import assemble
from ingestor.backends.targets import make_target
from ingestor.export import HANDWRITTEN
from ingestor.recipe import Pointer, RuntimeScalar, Scalar, Source, Workspace
from ingestor.runtime.launches import pack_scalar
from umd import Graph
from umd.files.errors import UkdError

SOURCE = r"""
#include <cstdlib>
#include <mutex>
#include <set>
#include "ukd_select.h"
namespace ukd {
using std::string, std::string_view, std::to_string, std::vector;

static string quoted(string_view bytes) {
    string text = "b'";
    for (unsigned char byte : bytes) text += {'\\', 'x', "0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    return text + "'";
}
template <class T> Span<T> kept(vector<T> items) { return *new vector<T>(std::move(items)); }

// Asks with a Python tuple. The answer is a run of items, each with its length and a colon before it.
struct Answer {
    char* at;
    explicit Answer(const string& question) {
        static auto ask = reinterpret_cast<char* (*)(const char*)>(std::stoull(getenv("UKD_THROWAWAY_SELECTION")));
        at = ask(question.c_str());
        if (const string_view fault = text(); !fault.empty()) throw Error(string(fault));
    }
    string_view text() {
        static std::mutex mutex;
        static auto& texts = *new std::set<string>;
        const size_t size = strtoul(at, &at, 10);
        at += 1 + size;
        const std::lock_guard lock(mutex);
        return *texts.emplace(at - size, size).first;
    }
    int64_t whole() { return atoll(text().data()); }
    double real() { return atof(text().data()); }
    uint32_t size() { return whole(); }
    template <class Read> auto list(Read read) {
        vector<decltype(read())> items;
        for (int64_t left = whole(); left--;) items.push_back(read());
        return items;
    }
    Span<int64_t> wholes() { return kept(list([&] { return whole(); })); }
    Span<string_view> texts() { return kept(list([&] { return text(); })); }
    Value value() {
        switch (whole()) {
            case 1: return whole() != 0;
            case 2: return whole();
            case 3: return real();
            case 4: return text();
            case 5: return wholes();
        }
        return {};
    }
};

const char* version() { return Answer("('version',)").text().data(); }
Span<Engine> engines() {
    static const Span<Engine> all = [a = Answer("('engines',)")]() mutable {
        return kept(a.list([&] { return Engine{a.text().data(), a.whole(), a.texts(), a.texts(), a.whole() != 0}; }));
    }();
    return all;
}

struct Target::Impl { DeviceFacts facts; };
Target::Target(DeviceFacts facts) : impl(new Impl{facts}) {}
const DeviceFacts& Target::facts() const { return impl->facts; }

struct Graph::Impl { string bytes; };
static vector<Tensor> tensors(const string& which, const Graph& graph) {
    Answer a("('tensors'," + graph.impl->bytes + ",'" + which + "')");
    return a.list([&] {
        return Tensor{a.whole(), a.text(), a.text(), a.wholes(), a.wholes(), a.whole(), a.whole(), a.whole() != 0};
    });
}
Graph::Graph(const void* bytes, size_t size) : impl(new Impl{quoted({(const char*)bytes, bytes ? size : 0})}) {
    inputs();
}
Graph::~Graph() = default;
vector<Tensor> Graph::inputs() const { return tensors("inputs", *this); }
vector<Tensor> Graph::outputs() const { return tensors("outputs", *this); }

struct Catalog::Impl {
    const Engine& engine;
    string query;
    Answer ask(const string& what) const { return Answer("('" + what + "'," + query + ")"); }
};
Catalog::Catalog(std::unique_ptr<const Impl> impl) : impl_(std::move(impl)) {}
Catalog::Catalog(Catalog&&) noexcept = default;
Catalog::~Catalog() = default;
const Engine& Catalog::engine() const { return impl_->engine; }
std::optional<Candidate> Catalog::best() const {
    const string_view name = impl_->ask("best").text();
    if (name.empty()) return {};
    return Candidate{new Kernel{name, {}, {}, {}}, {}};
}
vector<Knob> Catalog::knobs() const {
    Answer a = impl_->ask("knobs");
    return a.list([&] {
        Knob knob{a.text(), a.value(), a.list([&] { return a.value(); }), {}};
        if (a.whole()) knob.range = {a.real(), a.real()};
        return knob;
    });
}
int64_t Catalog::workspaceBytes(const Candidate&) const { return impl_->ask("workspace").whole(); }
Recipe Catalog::recipe(const Candidate&) const {
    Answer a = impl_->ask("recipe");
    const auto code = [&]() -> std::variant<Program, CodeObject> {
        if (a.whole()) return CodeObject{a.text(), a.text()};
        return Program{string(a.text()), kept(a.list([&] { return Header{a.text().data(), a.text().data()}; })),
                       a.list([&] { return string(a.text()); })};
    };
    const auto argument = [&] {
        return Argument{a.text(), Argument::Kind(a.whole()), ScalarType(a.whole()),
                        a.whole() ? std::optional(a.whole()) : std::nullopt, string(a.text())};
    };
    const auto launch = [&] {
        return Launch{code(), a.text().data(), {a.size(), a.size(), a.size()}, {a.size(), a.size(), a.size()},
                      a.size(), a.list(argument)};
    };
    return {a.list(launch), a.whole(), a.list([&] { return InPlace{a.whole(), a.whole()}; })};
}

static string literal(const Value& value) {
    char real[40];
    string items;
    switch (value.index()) {
        case 1: return std::get<1>(value) ? "True" : "False";
        case 2: return to_string(std::get<2>(value));
        case 3: return snprintf(real, sizeof real, "%.17e", std::get<3>(value)), real;
        case 4: return quoted(std::get<4>(value));
    }
    for (int64_t item : std::get<5>(value)) items += to_string(item) + ",";
    return "(" + items + ")";
}
Catalog Engine::select(const Graph& graph, const Target& target, const Options& options) const {
    const DeviceFacts& facts = target.facts();
    string query = to_string(id) + "," + graph.impl->bytes + ",(" + quoted(facts.arch);
    for (int64_t fact : {facts.warpSize, facts.ldsSize, *facts.cuCount, *facts.totalGlobalMem, *facts.memoryBusWidth,
                         *facts.memoryClockRate}) query += "," + to_string(fact);
    query += "),{";
    for (const NamedValue& knob : options.knobs) query += quoted(knob.name) + ":" + literal(knob.value) + ",";
    query += "},[";
    for (string_view name : options.allow) query += quoted(name) + ",";
    query += "]," + (options.maxWorkspace ? to_string(*options.maxWorkspace) : "None");
    return Catalog(std::unique_ptr<Catalog::Impl>(new Catalog::Impl{*this, query}));
}
bool Engine::isApplicable(const Graph& graph, const Target& target, const Options& options) const {
    return select(graph, target, options).best().has_value();
}
}
"""
FACTS = ("warp_size", "lds_size", "cu_count", "total_global_mem", "memory_bus_width", "memory_clock_rate")
_held = threading.local()
_callbacks = []


def write_project(library, folder):
    """One library can be served in a process."""
    shutil.copytree(HANDWRITTEN, folder)
    (folder / "select_throwaway.cpp").write_text(SOURCE)
    (folder / "main.cpp").write_text("int main() { return 2; }\n")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def ask(question):
        try:
            answer = "", _answer(library, *ast.literal_eval(question.decode()))
        except UkdError as error:
            answer = str(error)
        _held.answer = ctypes.create_string_buffer(_encoded(answer))
        return ctypes.addressof(_held.answer)

    _callbacks.append(ask)
    os.environ["UKD_THROWAWAY_SELECTION"] = str(ctypes.cast(ask, ctypes.c_void_p).value)


def _encoded(item):
    """A list has its length before it, and a tuple does not."""
    if isinstance(item, list | tuple):
        return b"".join(map(_encoded, (len(item), *item) if isinstance(item, list) else item))
    data = item if isinstance(item, bytes) else str(int(item) if isinstance(item, bool) else item).encode()
    return b"%d:%b" % (len(data), data)


def _answer(library, what, *query):
    if what == "version":
        return version("ukd")
    if what == "engines":
        return [(e.name, e.id, e.ued.descriptor.behavior_notes, _relaxations(e), True) for e in library.engines]
    if what == "tensors":
        return list(map(_tensor, getattr(Graph.from_bytes(query[0]), query[1])))
    engine, graph, (arch, *facts), knobs, allow, max_workspace = query
    target = make_target("hip" if b"gfx" in arch else "cuda", arch.decode(), **dict(zip(FACTS, facts, strict=True)))
    knobs = {name.decode(): value.decode() if isinstance(value, bytes) else value for name, value in knobs.items()}
    device = target.arch if target.backend == "hip" else "cuda:0"
    selection = library.select(graph, device, knobs, max_workspace=max_workspace, allow=[*map(bytes.decode, allow)])
    # What the plugin read from the device must be what Python selects for.
    if selection.target != target:
        raise UkdError(f"the plugin's device is {target}, not {selection.target}")
    catalog = next((each for each in selection.catalogs if each.engine.id == engine), None)
    if what == "best":
        return catalog.best.kernel if catalog else ""
    if what == "knobs":
        return [
            (name, _value(knob.default), list(map(_value, knob.values)), (1, knob.range) if knob.range else 0)
            for name, knob in catalog.knobs.items()
        ]
    if what == "workspace":
        return catalog.best.workspace_bytes
    recipe = catalog.best.recipe()
    return [_launch(launch, target) for launch in recipe.launches], recipe.workspace_bytes, list(recipe.in_place)


def _relaxations(engine):
    return sorted({name for pack in engine.packs for name in pack.relaxations})


def _tensor(t):
    sizes = list(t.dims), list(t.strides), t.element_bytes or 0, t.alignment
    return t.uid, t.name, t.dtype, sizes, t.is_runtime_pass_by_value


def _value(value):
    index = [type(None), bool, int, float, str, tuple].index(type(value))
    return index, () if value is None else list(value) if isinstance(value, tuple) else value


def _launch(launch, target):
    if isinstance(launch.code, Source):
        program = assemble(launch.code, target.backend)
        options = import_module(f"ingestor.backends.{target.backend}").options(target)
        code = 0, program.main, list(program.headers.items()), [*options, *program.flags]
    else:
        binary = read_code_object(launch.code, target)
        code = 1, binary.code, "".join(f"{each.kind[0]}{each.nbytes:05}" for each in binary.parameters)
    shape = launch.grid, launch.block, launch.shared_mem_bytes
    return code, launch.code.entry, shape, list(map(_argument, launch.arguments))


def _argument(argument):
    kind = [Pointer, Workspace, Scalar, RuntimeScalar].index(type(argument))
    scalar_type, uid, value = getattr(argument, "type", "i32"), getattr(argument, "uid", None), b""
    if isinstance(argument, Scalar):
        value = pack_scalar(scalar_type, argument.value if isinstance(argument.value, tuple) else [argument.value], "")
    return argument.name, kind, ["i32", "u32", "i64", "f32"].index(scalar_type), 0 if uid is None else (1, uid), value
