"""The child's side of `trial`."""

import pickle
import sys

from cera_wgpu.errors import Error
from cera_wgpu.runtime.compilers import tint
from cera_wgpu.runtime.device import Device


def main() -> None:
    source, route, arguments = pickle.load(sys.stdin.buffer)
    try:
        if route.passthrough:
            tint.validate(source.code)
        Device(**arguments).pipelines.compiler.build(source, route)
    except Error as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
