"""The heuristic descriptor, its features, its model files, and scoring kernels with them."""
