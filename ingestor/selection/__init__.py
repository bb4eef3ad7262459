"""Which kernels apply to a graph, in which order, why the others do not, and a chosen kernel's recipe."""
