"""Install moe4's pinned C++ dependencies from conda-forge into the given folder."""

import asyncio
import sys

import rattler

PACKAGES = [
    "cli11 ==2.7.2",
    "cutlass ==4.3.5",
    "dlpack ==1.3",
    "fmt ==12.2.0",
    "gtest ==1.17.0",
    "libhwy ==1.4.0",
    "nlohmann_json ==3.12.0",
    "rapidcheck ==2023.4.13",
]


async def install(prefix: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
