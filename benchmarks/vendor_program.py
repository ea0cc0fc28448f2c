"""A user's program that runs each sample through `acl` or `libnoe`.

bench exec benchmarks/vendor_program.py MODEL.om|MODEL.cix SAMPLES INPUT_NAME ...
"""

import sys
from pathlib import Path

from peer_plain_run import samples


def through_acl(path, feeds):
    import acl

    from npubench.backends.ascend.client import AclDevice, DeviceModel

    device = AclDevice(acl)
    with device.active():
        model = DeviceModel(device, path)
        for arrays in feeds:
            model.feed([array.astype(x.dtype) for x, array in zip(model.inputs, arrays, strict=True)])
            model.execute()
            model.results()
    device.close()


def through_libnoe(path, feeds):
    from NOE_Engine import EngineInfer

    engine = EngineInfer(path)
    for arrays in feeds:
        engine.forward(arrays)
    engine.clean()


if __name__ == "__main__":
    built = Path(sys.argv[1])
    (through_acl if built.suffix == ".om" else through_libnoe)(built, samples(sys.argv[2], sys.argv[3:]))
