"""hipDNN's graphs: the model, a builder, both file formats, and the registry of ops."""

from umd.graph.builder import GraphBuilder
from umd.graph.layout import LAYOUTS
from umd.graph.model import Graph, Node
from umd.graph.registry import ENUMS, OPS, find_op
from umd.graph.spec import Attribute, Edge, Op
from umd.graph.tensor import Tensor

__all__ = [
    "ENUMS",
    "LAYOUTS",
    "OPS",
    "Attribute",
    "Edge",
    "Graph",
    "GraphBuilder",
    "Node",
    "Op",
    "Tensor",
    "find_op",
]
