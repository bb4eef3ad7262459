"""The example engines on a GPU beside PyTorch, by graph replay, in bfloat16, on shapes that they were not tuned on.

To time a tuned model's picks, give its folder:

    ukd autotune examples/*/shapes.csv -d examples/flash_attention -d examples/rms_norm --no-builtin -o tuned
    python -m benchmarks.examples tuned
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.compiling import compile_all
from benchmarks.elementwise import replayed
from benchmarks.measure import print_table
from ingestor import Library, Plan
from ingestor.backends import find_device
from umd import GraphBuilder

ENGINES = [Path(__file__).parents[1] / "examples" / name for name in ("flash_attention", "rms_norm")]
EPSILON = 1e-5
# Rows and columns.
NORMS = [(8, 4096), (512, 4096), (16384, 4096), (8192, 8192), (65536, 768), (262144, 128)]
# Batch, heads, heads of keys, length, depth, and whether it is causal.
ATTENTIONS = [
    (32, 12, 12, 197, 64, False),
    (8, 16, 16, 1024, 64, True),
    (4, 16, 16, 4096, 64, False),
    (1, 32, 8, 512, 128, True),
    (2, 32, 8, 4096, 128, True),
    (4, 16, 16, 2048, 128, False),
]


def norm_graph(rows, columns):
    builder = GraphBuilder(dtype="BFLOAT16")
    x, y = (builder.tensor(name, (rows, columns)) for name in "xy")
    inputs = {"x": x, "scale": builder.tensor("scale", (1, columns))}
    inputs["epsilon"] = builder.constant("epsilon", EPSILON, "FLOAT")
    builder.node("rms_norm", inputs, {"y": y}, forward_phase="INFERENCE")
    return builder.build()


def attention_graph(batch, heads, groups, length, depth, is_causal):
    builder = GraphBuilder(dtype="BFLOAT16")
    counts = {"q": heads, "k": groups, "v": groups, "o": heads}
    q, k, v, o = (builder.tensor(name, (batch, count, length, depth), layout="bshd") for name, count in counts.items())
    builder.node("sdpa_fwd", {"q": q, "k": k, "v": v}, {"o": o}, causal_mask=is_causal, attn_scale_value=depth**-0.5)
    return builder.build()


def norm_peers(torch, shape, arrays):
    return [partial(torch.nn.functional.rms_norm, arrays["x"], shape[1:], arrays["scale"][0], EPSILON)]


def attention_peers(torch, shape, arrays):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(backend):
        with sdpa_kernel(backend):
            operands = (arrays[name] for name in "qkv")
            return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=shape[5], enable_gqa=True)

    return [partial(attend, SDPBackend.FLASH_ATTENTION), partial(attend, SDPBackend.CUDNN_ATTENTION)]


def contest(torch, device, shape, recipes, peers_for):
    """The pick, its microseconds, the fastest kernel's, and each peer's. Each result must be close to PyTorch's."""
    graph, arrays = recipes[0].graph, {}
    for tensor in (*graph.inputs, *graph.outputs):
        memory = torch.randn(tensor.span, dtype=torch.bfloat16, device="cuda")
        arrays[tensor.name] = memory.as_strided(tensor.dims, tensor.strides)
    peers, result = peers_for(torch, shape, arrays), arrays[graph.outputs[0].name]
    right, ours = peers[0](), []
    for recipe in recipes:
        result.fill_(float("nan"))
        ours.append(replayed(torch, device, partial(Plan(recipe, device).execute, arrays)))
        torch.testing.assert_close(result, right, rtol=0.02, atol=0.02)
    return shape, recipes[0].kernel, ours[0], min(ours), *(replayed(torch, device, peer) for peer in peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tuned", nargs="*", help="a folder that `ukd autotune` wrote")
    options = parser.parse_args()
    import torch  # Not at the top: the processes that compile import this module too.

    if not (torch.cuda.is_available() and torch.version.cuda):
        print("This benchmark needs an NVIDIA GPU that PyTorch can use.")
        return
    device = find_device("cuda")
    library = Library(*ENGINES, *options.tuned, builtin=False, device=device.name)
    for title, shapes, graph_for, peers_for, peers in (
        ("RMS norm", NORMS, norm_graph, norm_peers, ["PyTorch µs"]),
        ("Attention", ATTENTIONS, attention_graph, attention_peers, ["PyTorch's flash µs", "PyTorch's cuDNN µs"]),
    ):
        recipes = {shape: [each.recipe() for each in library.select(graph_for(*shape)).candidates] for shape in shapes}
        compile_all((recipe for found in recipes.values() for recipe in found), device)
        print_table(
            f"{title} on {device.product}, with PyTorch {torch.__version__}",
            ["Shape", "Pick", "Pick µs", "Fastest variant µs", *peers],
            (contest(torch, device, shape, found, peers_for) for shape, found in recipes.items()),
        )


if __name__ == "__main__":
    main()
