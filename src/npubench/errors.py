"""Failures that users are told about in one message, without a traceback."""


class NpubenchError(Exception):
    """The message names the cause and, where there is one, the fix."""

    exit_code = 1


class InputError(NpubenchError):
    """A file, option or setting that the user gave is wrong."""

    exit_code = 2


class UnavailableError(NpubenchError):
    """A backend cannot run on this machine; the message says what to install."""


class UnsupportedError(NpubenchError):
    """A backend cannot take this model; the message names the node."""


class BackendError(NpubenchError):
    """A converter or runtime failed on work that it should have done."""
