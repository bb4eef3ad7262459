"""A host that loads an engine plugin and calls it through the C ABI, in the order in which hipDNN does."""

import ctypes
import json
import os
import tempfile
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import flatbuffers

from tests.ingestor.export.building import HERE, run

STATUSES = ["SUCCESS", "BAD_PARAM", "INVALID_VALUE", "INTERNAL_ERROR", "ALLOC_FAILED", "NOT_APPLICABLE"]
INFO, WARN, ERROR = range(3)


class PluginError(Exception):
    """Its text is the status, then the plugin's last error."""


class Data(ctypes.Structure):
    _fields_ = (("ptr", c_void_p), ("size", c_size_t))


class Buffer(ctypes.Structure):
    _fields_ = (("uid", c_int64), ("ptr", c_void_p))


@contextmanager
def lent(data):
    """Bytes, or a graph's, that are valid only during one call."""
    data = data if isinstance(data, bytes) else data.to_bytes()
    memory = ctypes.create_string_buffer(data, len(data))
    try:
        yield byref(Data(ctypes.addressof(memory), len(data)))
    finally:
        ctypes.memset(memory, 0xAB, len(data))


def config(engine_id, knobs=()):
    """An EngineConfig. `knobs` is a dict, or pairs."""
    builder = flatbuffers.Builder()
    settings = [_setting(builder, *each) for each in (knobs.items() if isinstance(knobs, dict) else knobs)]
    builder.StartVector(4, len(settings), 4)
    for setting in reversed(settings):
        builder.PrependUOffsetTRelative(setting)
    vector = builder.EndVector()
    builder.StartObject(2)
    builder.PrependInt64Slot(0, engine_id, 0)
    builder.PrependUOffsetTRelativeSlot(1, vector, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _setting(builder, name, value):
    tag = [int, float, str].index(type(value))
    name, value = builder.CreateString(name), builder.CreateString(value) if isinstance(value, str) else value
    builder.StartObject(1)
    [builder.PrependInt64Slot, builder.PrependFloat64Slot, builder.PrependUOffsetTRelativeSlot][tag](0, value, 0)
    table = builder.EndObject()
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(0, name, 0)
    builder.PrependUint8Slot(1, tag + 1, 0)
    builder.PrependUOffsetTRelativeSlot(2, table, 0)
    return builder.EndObject()


class Plugin:
    def __init__(self, path):
        self.path, self.logged = path, []
        self._library = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
        self.name = self._text("PluginGetName")
        self.type = self.ask(c_int, "PluginGetType").value
        self.version = self._text("PluginGetVersion")
        self._callback = ctypes.CFUNCTYPE(None, c_int, c_char_p)(lambda *entry: self.logged.append(entry))
        self.call("PluginSetLoggingCallback", self._callback)
        self.call("PluginSetLogLevel", INFO)
        self.api_version = self._text("PluginGetApiVersion")
        total = self.ask(c_uint32, "EnginePluginGetAllEngineIds", None, 0).value
        ids = (c_int64 * total)()
        assert self.ask(c_uint32, "EnginePluginGetAllEngineIds", ids, total).value == total
        self.engines = {self._text("EnginePluginGetEngineName", c_int64(each)): each for each in ids}

    def call(self, name, *arguments):
        if status := getattr(self._library, f"hipdnn{name}")(*arguments):
            raise PluginError(f"{STATUSES[status]}: {self.last_error()}")

    def ask(self, answer_type, name, *arguments):
        """For a call whose last parameter is its answer."""
        answer = answer_type()
        self.call(name, *arguments, byref(answer))
        return answer

    def last_error(self):
        message = c_char_p()
        self._library.hipdnnPluginGetLastErrorString(byref(message))
        return message.value.decode(errors="replace")

    @contextmanager
    def handle(self):
        pointer = self.ask(c_void_p, "EnginePluginCreate")
        try:
            yield Handle(self, pointer)
        finally:
            self.call("EnginePluginDestroy", pointer)

    def _text(self, name, *arguments):
        return self.ask(c_char_p, name, *arguments).value.decode()


class Handle:
    def __init__(self, plugin, pointer):
        self.plugin, self.pointer = plugin, pointer

    def call(self, name, *arguments):
        self.plugin.call(f"EnginePlugin{name}", self.pointer, *arguments)

    def ask(self, answer_type, name, *arguments):
        return self.plugin.ask(answer_type, f"EnginePlugin{name}", self.pointer, *arguments)

    def set_stream(self, stream):
        self.call("SetStream", c_void_p(stream))

    def applicable(self, graph):
        names = {number: name for name, number in self.plugin.engines.items()}
        ids = (c_int64 * len(names))()
        with lent(graph) as data:
            count = self.ask(c_uint32, "GetApplicableEngineIds", data, ids, len(ids)).value
        return sorted(names[each] for each in ids[:count])

    def details_bytes(self, engine, graph):
        with lent(graph) as data:
            details = self.ask(Data, "GetEngineDetails", c_int64(self.plugin.engines[engine]), data)
        copy = ctypes.string_at(details.ptr, details.size)
        self.call("DestroyEngineDetails", byref(details))
        assert (details.ptr, details.size) == (None, 0)
        return copy

    def details(self, engine, graph):
        """As flatc reads them, with the knobs by id."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "details.bin").write_bytes(self.details_bytes(engine, graph))
            flags = "--json", "--strict-json", "--defaults-json", "--raw-binary"
            run("flatc", *flags, HERE / "details.fbs", "--", "details.bin", cwd=folder)
            details = json.loads(Path(folder, "details.json").read_text())
        return details | {"knobs": {knob["knob_id"]: knob for knob in details["knobs"]}}

    def workspace_bytes(self, config_bytes, graph):
        with lent(config_bytes) as settings, lent(graph) as data:
            return self.ask(c_size_t, "GetWorkspaceSize", settings, data).value

    @contextmanager
    def context(self, engine, graph, knobs=()):
        config_bytes = config(self.plugin.engines[engine], knobs)
        bound = self.workspace_bytes(config_bytes, graph)
        with lent(config_bytes) as settings, lent(graph) as data:
            pointer = self.ask(c_void_p, "CreateExecutionContext", settings, data)
        try:
            context = Context(self, pointer)
            assert context.workspace_bytes <= bound
            yield context
        finally:
            self.call("DestroyExecutionContext", pointer)


class Context:
    def __init__(self, handle, pointer):
        self.handle, self.pointer = handle, pointer
        self.workspace_bytes = handle.ask(c_size_t, "GetWorkspaceSizeFromExecutionContext", pointer).value

    def execute(self, addresses, workspace=None, handle=None):
        """`addresses` maps uids to pointers."""
        buffers = (Buffer * len(addresses))(*addresses.items())
        (handle or self.handle).call("ExecuteOpGraph", self.pointer, c_void_p(workspace), buffers, len(buffers))
