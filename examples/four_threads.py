"""Four models on four threads. Each thread has a context, a stream and a loaded model of its own.

bench exec --strict examples/four_threads.py a.om b.om c.om d.om

The models have one float32 input and one float32 output. The same file may be given several times.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import acl
import numpy as np
from acl_helpers import Model, check, open_device, open_stream, upload


def serve(path, frames):
    """Run frames filled with 0, 1, 2, ... and return each output's mean."""
    with ExitStack() as stack:
        stream = open_stream(stack)
        model = Model(stack, path)
        buffer = model.new_input(0)
        inputs, outputs = model.dataset([buffer]), model.dataset([model.output])
        means = []
        for frame in range(frames):
            upload(buffer[0], np.full(model.input_dims(0), frame, np.float32))
            check(acl.mdl.execute_async(model.id, inputs, outputs, stream))
            check(acl.rt.synchronize_stream(stream))
            means.append(model.result().mean())
        return means


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs=4)
    parser.add_argument("--frames", type=int, default=8)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        open_device(stack)
        with ThreadPoolExecutor(len(arguments.models)) as pool:
            results = list(pool.map(lambda path: serve(path, arguments.frames), arguments.models))
    for path, means in zip(arguments.models, results, strict=True):
        print(f"{path}: {' '.join(f'{mean:g}' for mean in means)}")


if __name__ == "__main__":
    main()
