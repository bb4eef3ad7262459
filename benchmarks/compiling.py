"""Compiling on every core before anything is timed: on a busy host, cuDNN's own timing picks worse kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from ingestor.runtime.launches import compile_launch


def compile_all(recipes, target):
    launches = {launch.code: launch for recipe in recipes for launch in recipe.launches}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_launch, launches.values(), repeat(target), chunksize=4))
