"""Compiling on every core before anything is timed: on a busy host, cuDNN's own timing picks worse kernels."""

from ingestor.trial.pool import WorkerPool


def compile_all(recipes, device):
    distinct = {tuple(launch.code for launch in recipe.launches): recipe for recipe in recipes}
    with WorkerPool([device.name]) as pool:
        for build in [pool.compile(recipe) for recipe in distinct.values()]:
            build.result()
