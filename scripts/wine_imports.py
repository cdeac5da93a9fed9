"""The `sitecustomize` of the Wine test bed, which halves the time of `import torch`.

Under Wine, each `stat` or `open` is a dozen exchanges with its server, and PyTorch's import makes thousands. The bed's
files never change during a run, so one listing of each folder answers most of them. Other paths are left alone.
"""

import _winapi
import atexit
import gc
import ntpath
import os
import sys
from importlib import _bootstrap_external as importer

listings = {}


def stat(path):
    folder, _, name = path.rpartition("\\")
    if folder not in listings:
        listings[folder] = {entry.name.lower(): entry for entry in os.scandir(folder)}
    if (entry := listings[folder].get(name.lower())) is None:
        raise FileNotFoundError(path)
    return entry.stat()


def read(path):
    size = stat(path).st_size
    file = _winapi.CreateFile(path, _winapi.GENERIC_READ, 7, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        return _winapi.ReadFile(file, size)[0]
    finally:
        _winapi.CloseHandle(file)


def is_in_the_bed(path, ending):
    return isinstance(path, str) and path.startswith(sys.prefix) and path.endswith(ending)


def in_the_bed(ending, quick, usual):
    return lambda path, **options: quick(path) if is_in_the_bed(path, ending) else usual(path, **options)


get_data = importer.FileLoader.get_data
importer.FileLoader.get_data = lambda loader, path: (
    read(path) if is_in_the_bed(path, ".pyc") else get_data(loader, path)
)
importer._path_stat = in_the_bed("", stat, importer._path_stat)
# `inspect` asks these about every module that is loaded.
os.stat = in_the_bed(".py", stat, os.stat)
ntpath._getfinalpathname = in_the_bed(".py", str, ntpath._getfinalpathname)

# Otherwise a fifth of the time goes on searching the modules for cycles, as they load and again at exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
