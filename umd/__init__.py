"""What is asked, and whether it matches: hipDNN's graphs, and matchers over them."""

from umd.files.diagnostics import DescriptorError, Diagnostic
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph, GraphBuilder, Node, Tensor
from umd.matching.device import DeviceFacts
from umd.matching.matcher import Match, Matcher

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
