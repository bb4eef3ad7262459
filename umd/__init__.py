"""What is asked, and whether it matches: hipDNN's graphs, and matchers over them."""

from umd.device import DeviceFacts
from umd.diagnostics import DescriptorError, Diagnostic
from umd.errors import GraphError, UkdError
from umd.graph import Graph, GraphBuilder, Node, Tensor
from umd.matcher import Match, Matcher

__all__ = [
    "DescriptorError",
    "DeviceFacts",
    "Diagnostic",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "Match",
    "Matcher",
    "Node",
    "Tensor",
    "UkdError",
]
