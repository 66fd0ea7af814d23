"""Ends a run that hangs outside any test, and prints its stacks. Inside a test, pytest does that itself."""

import faulthandler
import os

import pytest

_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # Later, it is captured.


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    _end_if_hung(session.config)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    """It stays set while fixtures end, and while Python waits for threads and exit handlers."""
    _end_if_hung(session.config)


def _end_if_hung(config):
    seconds = float(config.getini("faulthandler_timeout"))
    faulthandler.dump_traceback_later(seconds, exit=True, file=config.stash[_STDERR])
