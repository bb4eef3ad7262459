"""HIP sources of the built-in engines. Descriptors and `#include` lines name each by its file name alone."""
