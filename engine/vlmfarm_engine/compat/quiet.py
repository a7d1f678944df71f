"""Turns off library output that would only mislead a user."""

import logging
import os


def silence_false_alarms() -> None:
    """Call it before the libraries are imported.

    Reason: transformers warns about published configs, which a user can do nothing about. NNCF imports
    `torch.utils.cpp_extension`, which warns that there is no GPU.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("torch.utils.cpp_extension").disabled = True
