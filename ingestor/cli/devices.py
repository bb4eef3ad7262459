import click
from msgspec.structs import asdict

from ingestor.archs import PRODUCTS
from ingestor.backends import GPU_DRIVER_FILES, DeviceError, default_device_name, find_device, find_target, list_gpus
from ingestor.backends.targets import GIB, KIB, Target
from ingestor.cli.common import json_option, say, say_json, say_table

_COLUMNS = ("product", "arch", "compute units", "shared memory", "memory")


@click.command()
@json_option
def command(as_json: bool) -> None:
    """List the devices that can run kernels, and the targets that need no hardware."""
    devices, unavailable = [], {}
    for backend in GPU_DRIVER_FILES:
        try:
            devices += list_gpus(backend)
        except DeviceError as error:
            unavailable[backend] = str(error)
    devices.append(find_device("cpu"))
    default = default_device_name()
    if as_json:
        say_json(
            {
                "default": default,
                "devices": [{"name": each.name, "product": each.product, **asdict(each.target)} for each in devices],
                "unavailable": unavailable,
                "targets": [{"product": each.name, **asdict(find_target(arch))} for arch, each in PRODUCTS.items()],
            }
        )
        return
    say_table(("device", *_COLUMNS), [(each.name, *_cells(each.product, each.target)) for each in devices])
    say(f"\nThe default is {default}.")
    for reason in unavailable.values():
        say(f"Not available: {reason}")
    say("\nTargets that need no hardware, as in --device gfx942. Their kernels run on the CPU's imitation of them:\n")
    say_table(_COLUMNS, [_cells(each.name, find_target(arch)) for arch, each in PRODUCTS.items()])


def _cells(product: str, target: Target) -> tuple[object, ...]:
    shared, memory = (target.lds_size or 0) // KIB, (target.total_global_mem or 0) / GIB
    return product, target.arch, target.cu_count, f"{shared} KiB", f"{memory:.0f} GiB"
