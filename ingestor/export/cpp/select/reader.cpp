// Reads a graph from bytes that nobody has verified. It refuses what the Python library refuses.
#include <algorithm>

#include "element.h"
#include "generated/registry.h"
#include "select/graph.h"

namespace ukd::core {

static constexpr Any noAttributes[1];
const TensorData noTensor{};
const NodeData noNode{noPlaces, noAttributes};

namespace {

using flatbuffer::Table;

[[noreturn, gnu::cold, gnu::noinline]] void unsound(const char* cause) { throw Error(cause); }
[[noreturn, gnu::cold, gnu::noinline]] void unsound(int64_t uid, const char* cause) {
    throw Error("tensor " + std::to_string(uid) + " " + cause);
}

bool isUtf8(std::string_view text) {
    for (size_t index = 0; index < text.size();) {
        const uint8_t lead = text[index++];
        if (lead < 0x80) continue;
        const int more = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
        uint32_t point = lead & 0x3F >> more;
        for (int count = 0; count < more; ++count) {
            if (index == text.size() || (text[index] & 0xC0) != 0x80) return false;
            point = point << 6 | (text[index++] & 0x3F);
        }
        const bool isShortest = point >= (more == 1 ? 0x80u : more == 2 ? 0x800u : 0x10000u);
        if (lead < 0xC0 || lead > 0xF4 || !isShortest || point > 0x10FFFF || point >> 11 == 0x1B) return false;
    }
    return true;
}

Any numberAt(flatbuffer::Cursor at, char code) {
    switch (code) {
        case '?': return Bool(at.read<bool>());
        case 'b': return Int(at.read<int8_t>());
        case 'B': return Int(at.read<uint8_t>());
        case 'h': return Int(at.read<int16_t>());
        case 'H': return Int(at.read<uint16_t>());
        case 'i': return Int(at.read<int32_t>());
        case 'I': return Int(at.read<uint32_t>());
        case 'q': return Int(at.read<int64_t>());
        case 'f': return Float(at.read<float>());
        default: return Float(at.read<double>());
    }
}

template <class T> T scalar(const Table& table, WireField field) {
    return table.scalar<T>(field.slot, T(field.absent));
}
Int optionalInt(const Table& table, WireField field) {
    return Int(scalar<int64_t>(table, field), table.has(field.slot));
}
bool leadsOn(const Table& table, WireField field) { return table.scalar<uint32_t>(field.slot); }

template <class T> const T& choice(Span<T> choices, uint64_t number) {
    if (number >= choices.size()) unsound("an enum has a value that this version of ukd does not know");
    return choices[number];
}

const DataType* dataType(const Table& table, WireField field, const DataType* otherwise = dataTypes.data()) {
    const int8_t number = scalar<int8_t>(table, field);
    return number ? &choice(dataTypes, number) : otherwise;
}

class Reader {
public:
    Reader(size_t size, Arena& arena, GraphData& graph)
        : allowance_(size + limits::sharedBytes), arena_(arena), graph_(graph) {}

    void read(const Table& root) {
        namespace w = wire::Graph;
        checkLayout(root, w::all);
        if (!leadsOn(root, w::tensors) || !leadsOn(root, w::nodes)) {
            unsound("not a hipDNN graph: the buffer has no list of tensors, or none of nodes");
        }
        const auto tensors = root.vector<Table>(w::tensors.slot), nodes = root.vector<Table>(w::nodes.slot);
        if (tensors.size() > limits::tensors || nodes.size() > limits::nodes) {
            unsound("the graph has more tensors or nodes than the limit");
        }
        name(root, w::name);
        if (root.has(w::id.slot)) root.field(w::id.slot).need(w::id.bytes);
        if (root.has(w::preferred_engine_id.slot))
            graph_.preferredEngine = scalar<int64_t>(root, w::preferred_engine_id);
        graph_.is_override_shape_enabled = Bool(scalar<bool>(root, w::is_override_shape_enabled));
        readTensors(tensors, dataType(root, w::intermediate_data_type), dataType(root, w::io_data_type));
        readNodes(nodes, dataType(root, w::compute_data_type));
        summarise(root.scalar<std::array<uint32_t, 3>>(w::min_required_engine_api_version.slot));
    }

    // Tables of one kind mostly share a vtable, which is then checked once.
    void checkLayout(const Table& table, Span<WireField> fields) {
        const std::pair<const void*, const void*> layout(table.vtable().data(), fields.data());
        if (std::exchange(checked_, layout) == layout) return;
        if (table.vtable().size() > 255 || table.vtable().size() % 2) unsound("a vtable has an impossible size");
        // Both are exact for a table of up to 64 bytes. A longer one may only seem to have a clash.
        uint64_t taken = 0, clashes = 0;
        size_t end = 4;
        for (const WireField& field : fields) {
            const size_t start = table.offset(field.slot);
            if (!start) continue;
            if (start < 4) unsound("two fields of a table overlap");
            const uint64_t ones = (uint64_t{1} << field.bytes) - 1, bits = ones << start % 64 | ones >> -start % 64;
            clashes |= taken & bits, taken |= bits, end = std::max(end, start + field.bytes);
        }
        if (end > table.size()) unsound("a field lies outside its table");
        for (const WireField* a = fields.begin(); clashes && a != fields.end(); ++a) {
            for (const WireField* b = fields.begin(); b != a && table.has(a->slot); ++b) {
                const size_t first = table.offset(a->slot), second = table.offset(b->slot);
                if (second && first < second + b->bytes && second < first + a->bytes) {
                    unsound("two fields of a table overlap");
                }
            }
        }
    }

private:
    // Offsets may share a string or a vector, so that a small buffer can pose as a huge one.
    void charge(size_t bytes) {
        if (bytes > allowance_) unsound("the buffer's offsets lead to far more data than it holds");
        allowance_ -= bytes;
    }

    std::string_view text(const Table& table, WireField field) {
        const std::string_view found = table.string(field.slot);
        if (found.size() > limits::shortText) charge(found.size());
        if ((table.field(field.slot).follow() + 4 + found.size()).read<char>()) unsound("a string has no terminator");
        if (!isUtf8(found)) unsound("a string is not UTF-8");
        return found;
    }
    std::string_view name(const Table& table, WireField field) {
        return leadsOn(table, field) ? text(table, field) : ""sv;
    }

    Array ints(const Table& table, WireField field) {
        if (!table.has(field.slot)) return {nullptr, 0};
        const flatbuffer::Cursor at = table.field(field.slot).follow();
        const size_t count = at.read<uint32_t>(), step = field.code == 'q' ? 8 : widthOf(field.code);
        if (count > limits::vector) unsound("a list is longer than the limit");
        if (count > limits::shortVector) charge(count * step);
        const char* first = (at + 4).need(count * step);
        int64_t* items = arena_.allocate<int64_t>(count);
        for (size_t index = 0; index < count; ++index) {
            items[index] = step == 8 ? flatbuffer::load<int64_t>(first + 8 * index)
                                     : numberAt(at + (4 + index * step), field.code).number;
        }
        return {items, count};
    }
    static size_t widthOf(char code) { return code == 'i' || code == 'I' ? 4 : code == 'h' || code == 'H' ? 2 : 1; }

    void readTensors(const flatbuffer::Vector<Table>& tables, const DataType* intermediate, const DataType* io) {
        const size_t count = tables.size();
        TensorData* tensors = arena_.allocate<TensorData>(count);
        TensorRef* byUid = arena_.allocate<TensorRef>(count);
        for (size_t index = 0; index < count; ++index) {
            byUid[index] = new (tensors + index) TensorData;
            readTensor(tables[index], intermediate, io, tensors[index]);
        }
        std::sort(byUid, byUid + count, [](TensorRef a, TensorRef b) { return a->uid.value < b->uid.value; });
        graph_.tensors = {tensors, count}, graph_.byUid = {byUid, count};
        for (size_t index = 0; index < count; ++index) {
            const Int uid = byUid[index]->uid, offsets = byUid[index]->ragged_offset_tensor_uid;
            if (index && byUid[index - 1]->uid.value == uid.value) unsound(uid.value, "is there twice");
            if (offsets.known) withUid(offsets.value);
        }
    }

    void readTensor(const Table& table, const DataType* intermediate, const DataType* io, TensorData& tensor) {
        namespace w = wire::TensorAttributes;
        checkLayout(table, w::all);
        const int64_t uid = scalar<int64_t>(table, w::uid);
        tensor.uid = Int(uid), tensor.name = name(table, w::name);
        tensor.is_virtual = Bool(scalar<bool>(table, w::is_virtual));
        tensor.type = dataType(table, w::data_type, isTrue(tensor.is_virtual) ? intermediate : io);
        tensor.dtype = tensor.type->name, tensor.element_bytes = Int(tensor.type->bits / 8, tensor.type->bits >= 8);
        tensor.dims = ints(table, w::dims), tensor.strides = ints(table, w::strides);
        tensor.is_runtime_pass_by_value = Bool(scalar<bool>(table, w::is_runtime_pass_by_value));
        tensor.alignment = Int(scalar<int64_t>(table, w::alignment));
        tensor.ragged_offset_tensor_uid = optionalInt(table, w::ragged_offset_tensor_uid);
        tensor.ragged_offset_multiplier = Int(scalar<int64_t>(table, w::ragged_offset_multiplier));
        tensor.ragged = present(tensor.ragged_offset_tensor_uid);
        if (tensor.dims.size > limits::rank) unsound(uid, "has more dims than the limit");
        if (tensor.dims.size != tensor.strides.size) unsound(uid, "has not as many strides as dims");
        for (int64_t size : tensor.dims) {
            if (size < 0) unsound(uid, "has a negative dim");
        }
        if (tensor.alignment.value < 1) unsound(uid, "has an alignment below 1");
        if (const uint8_t arm = scalar<uint8_t>(table, w::value_type)) {
            if (!leadsOn(table, w::value)) unsound(uid, "lacks its constant");
            readConstant(table.field(w::value.slot).follow(), choice(valueArms, arm - 1), tensor);
        } else {
            leadsOn(table, w::value);
        }
        deriveLayout(tensor, arena_);
    }

    static void readConstant(flatbuffer::Cursor at, const ValueArm& arm, TensorData& tensor) {
        tensor.value_type = arm.name, tensor.value = numberAt(at, arm.code);
        if (tensor.value.kind == Any::boolean) tensor.value.kind = Any::whole;
        if (arm.code != 'B') {
            tensor.value_f32 = asFloat32(tensor.value);
        } else if (tensor.type->bits == 8) {
            tensor.value_f32 = Float(element::readerFor(tensor.dtype->text)(at.need(1)));
        }
    }

    TensorData* withUid(int64_t uid) const {
        const TensorRef tensor = tensorWithUid(&graph_, Int(uid));
        if (!isKnown(tensor)) unsound(uid, "is named, and is not in the graph");
        return const_cast<TensorData*>(tensor);
    }

    void readNodes(const flatbuffer::Vector<Table>& tables, const DataType* compute) {
        namespace w = wire::Node;
        NodeData* nodes = arena_.allocate<NodeData>(tables.size());
        graph_.nodes = {nodes, tables.size()}, graph_.node_count = Int(tables.size());
        for (size_t index = 0; index < tables.size(); ++index) {
            const Table table = tables[index];
            checkLayout(table, w::all);
            name(table, w::name);
            const uint8_t tag = scalar<uint8_t>(table, w::attributes_type);
            const bool hasFields = leadsOn(table, w::attributes), isOpKnown = tag < ops.size();
            if (isOpKnown && !(tag && hasFields)) unsound("a node has no op");
            const Op& op = ops[isOpKnown ? tag : 0];
            const Text type = dataType(table, w::compute_data_type, compute)->name;
            new (nodes + index) NodeData{op.places, noAttributes, op.opcode, type, &op};
            graph_.opBits |= bitOf(&op);
            if (isOpKnown) readOp(table.table(w::attributes.slot), nodes[index]);
        }
        checkForCycles();
    }

    void readOp(const Table& table, NodeData& node) {
        const Op& op = *node.spec;
        checkLayout(table, op.fields);
        Any* attributes = arena_.allocate<Any>(1 + op.attributes.size());
        node.attributes = attributes, *attributes++ = Any();
        for (const AttributeSpec& spec : op.attributes) {
            *attributes++ = table.has(spec.field.slot) ? attribute(table, spec) : spec.absent;
        }
        size_t most = 0, count = 0;
        for (const EdgeSpec& spec : op.edges) most += spec.isVector ? table.vector<int64_t>(spec.slot).size() : 1;
        Edge* edges = arena_.allocate<Edge>(most);
        for (const EdgeSpec& spec : op.edges) {
            const auto join = [&](int64_t uid, size_t index) {
                TensorData* tensor = withUid(uid);
                if (spec.isOutput && std::exchange(tensor->producer, &node)) unsound(uid, "has two producers");
                edges[count++] = {Edge::keyOf(spec.name, index), &spec, tensor};
                tensor->nodeBits |= uint64_t{1} << (&node - graph_.nodes.data()) % 64;
                node.inputCount += !spec.isOutput;
            };
            if (spec.isVector) {
                const Array uids = ints(table, {spec.slot, 4, 'q'});
                for (size_t index = 0; index < uids.size; ++index) join(uids[index], index);
            } else if (!spec.isOptional || table.has(spec.slot)) {
                join(table.scalar<int64_t>(spec.slot), 0);
            }
        }
        node.edges = {edges, count};
    }

    Any attribute(const Table& table, const AttributeSpec& spec) {
        switch (spec.kind) {
            case AttributeSpec::number: return numberAt(table.field(spec.field.slot), spec.field.code);
            case AttributeSpec::choice: return choice(spec.choices, scalar<int8_t>(table, spec.field));
            case AttributeSpec::text: return intern(text(table, spec.field), arena_);
            case AttributeSpec::ints: return ints(table, spec.field);
            default: return charge(table.string(spec.field.slot).size()), Any();
        }
    }

    // Takes away each node whose results no other node reads, from the last. Only a cycle leaves any.
    void checkForCycles() {
        const Span<NodeData> nodes = graph_.nodes;
        size_t *readers = arena_.allocate<size_t>(nodes.size()), *ready = arena_.allocate<size_t>(nodes.size());
        size_t count = 0;
        std::fill_n(readers, nodes.size(), 0);
        for (const NodeData& node : nodes) {
            for (const Edge& edge : node.inputs()) {
                if (edge.tensor->producer) ++readers[edge.tensor->producer - nodes.data()];
            }
        }
        for (size_t index = 0; index < nodes.size(); ++index) {
            if (!readers[index]) ready[count++] = index;
        }
        for (size_t next = 0; next < count; ++next) {
            for (const Edge& edge : nodes[ready[next]].inputs()) {
                const NodeRef producer = edge.tensor->producer;
                if (producer && !--readers[producer - nodes.data()]) ready[count++] = producer - nodes.data();
            }
        }
        if (count < nodes.size()) unsound("the graph has a cycle");
    }

    void summarise(std::array<uint32_t, 3> stamp) {
        int64_t *outputs = arena_.allocate<int64_t>(graph_.tensors.size()), minor = 0;
        size_t count = 0;
        for (TensorRef tensor : graph_.byUid) {
            if (!tensor->producer || isTrue(tensor->is_virtual)) continue;
            outputs[count++] = tensor->uid.value;
            graph_.writesNothing &= isTrue(equal(tensor->numel, Int(0)));
        }
        for (const TensorData& tensor : graph_.tensors) {
            const bool byValue = isTrue(tensor.is_runtime_pass_by_value);
            const bool isPlaced =
                isTrue(tensor.ragged) || tensor.alignment.value != wire::TensorAttributes::alignment.absent;
            minor = std::max<int64_t>(minor, tensor.ragged_offset_multiplier.value != 1 ? 4
                                             : isPlaced                                 ? 3
                                                                                        : 2 * byValue);
            if (byValue && isTrue(equal(tensor.numel, Int(0))) && !isKnown(graph_.empty_by_value_tensor)) {
                graph_.empty_by_value_tensor = &tensor;
            }
        }
        const std::array<int64_t, 2> stated{stamp[0], stamp[1]}, needed{1, minor};
        graph_.output_uids = {outputs, count};
        graph_.version_floor = {arena_.keep(std::max(stated, needed))->data(), 2};
    }

    size_t allowance_;
    Arena& arena_;
    GraphData& graph_;
    std::pair<const void*, const void*> checked_;
};

}  // namespace

void readGraph(const void* bytes, size_t size, Arena& arena, GraphData& graph) {
    if (size > limits::bytes) unsound("the graph is larger than the limit");
    Table root = Table::root(bytes, size);
    if (size >= 8 && std::string_view(static_cast<const char*>(bytes) + 4, 4) == containerIdentifier) {
        namespace w = wire::SerializedGraphAndPlan;
        Reader(size, arena, graph).checkLayout(root, w::all);
        const std::string_view blob = root.string(w::graph_blob.slot);
        root = Table::root(blob.data(), size = blob.size());
    }
    Reader(size, arena, graph).read(root);
}

}  // namespace ukd::core
