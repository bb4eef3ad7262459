"""hipDNN's graphs: the model, a builder, both file formats, and the registry of ops."""

from umd.graph.builder import GraphBuilder
from umd.graph.model import Graph
from umd.graph.registry import ENUMS, OPS
from umd.graph.structure import Node
from umd.graph.tensor import Tensor

__all__ = ["ENUMS", "OPS", "Graph", "GraphBuilder", "Node", "Tensor"]
