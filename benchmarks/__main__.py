"""Runs every benchmark, or those that are named, each in a process of its own: python -m benchmarks [NAME...]"""

import platform
import subprocess
import sys

from ingestor.backends import list_devices

ON_THE_HOST = ("decode", "criteria", "ranking", "selection", "loading", "calls", "commands", "quality", "export")
ON_A_GPU = ("launch", "elementwise", "conv", "whole", "starting")


def main():
    devices = list_devices()
    print(f"Python {platform.python_version()}; {'; '.join(device.product for device in devices)}", flush=True)
    has_gpu = devices[0].target.backend == "cuda"
    names = sys.argv[1:] or (ON_THE_HOST + ON_A_GPU if has_gpu else ON_THE_HOST)
    failed = [name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]
    if not (has_gpu or sys.argv[1:]):
        print(f"\nLeft out, since they need an NVIDIA GPU and PyTorch: {', '.join(ON_A_GPU)}")
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
