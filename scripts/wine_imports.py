"""The `sitecustomize` of the Wine test bed, which makes new interpreters start sooner.

Importing a module takes several `stat` calls, and each is a dozen exchanges with Wine's server. The
bed's modules never change during a run, so one listing of each folder can answer them all.
"""

import os
import sys
from importlib import _bootstrap_external as importer

stat, listings = importer._path_stat, {}


def listed_stat(path):
    folder, _, name = path.rpartition("\\")
    if not folder.startswith(sys.prefix):
        return stat(path)
    if folder not in listings:
        listings[folder] = {entry.name.lower(): entry for entry in os.scandir(folder)}
    if (entry := listings[folder].get(name.lower())) is None:
        raise FileNotFoundError(path)
    return entry.stat()


importer._path_stat = listed_stat
