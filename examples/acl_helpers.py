"""What both pyACL examples need. An ExitStack releases everything in reverse order, as ACL asks."""

import acl
import numpy as np

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
HUGE_FIRST = 0


def check(status):
    if status != 0:
        raise SystemExit(acl.get_recent_err_msg())


def checked(result):
    value, status = result
    check(status)
    return value


def open_device(stack, device=0):
    check(acl.init())
    stack.callback(acl.finalize)
    check(acl.rt.set_device(device))
    stack.callback(acl.rt.reset_device, device)


def open_stream(stack, device=0):
    """Give the calling thread a context, and return a stream in it."""
    stack.callback(acl.rt.destroy_context, checked(acl.rt.create_context(device)))
    stream = checked(acl.rt.create_stream())
    stack.callback(acl.rt.destroy_stream, stream)
    return stream


def upload(address, array):
    pointer, array = acl.util.numpy_contiguous_to_ptr(array)
    check(acl.rt.memcpy(address, array.nbytes, pointer, array.nbytes, HOST_TO_DEVICE))


class Model:
    """A model with one float32 output."""

    def __init__(self, stack, path):
        self._stack = stack
        self.id = checked(acl.mdl.load_from_file(path))
        stack.callback(acl.mdl.unload, self.id)
        self._desc = acl.mdl.create_desc()
        stack.callback(acl.mdl.destroy_desc, self._desc)
        check(acl.mdl.get_desc(self._desc, self.id))
        self.output = self._malloc(acl.mdl.get_output_size_by_index(self._desc, 0))

    def input_dims(self, index):
        return checked(acl.mdl.get_input_dims(self._desc, index))["dims"]

    def new_input(self, index):
        """A device buffer, as (address, size)."""
        return self._malloc(acl.mdl.get_input_size_by_index(self._desc, index))

    def dataset(self, buffers):
        dataset = acl.mdl.create_dataset()
        self._stack.callback(acl.mdl.destroy_dataset, dataset)
        for address, size in buffers:
            buffer = acl.create_data_buffer(address, size)
            self._stack.callback(acl.destroy_data_buffer, buffer)
            checked(acl.mdl.add_dataset_buffer(dataset, buffer))
        return dataset

    def result(self):
        array = np.empty(checked(acl.mdl.get_output_dims(self._desc, 0))["dims"], np.float32)
        check(acl.rt.memcpy(acl.util.numpy_to_ptr(array), array.nbytes, *self.output, DEVICE_TO_HOST))
        return array

    def _malloc(self, size):
        address = checked(acl.rt.malloc(size, HUGE_FIRST))
        self._stack.callback(acl.rt.free, address)
        return address, size
