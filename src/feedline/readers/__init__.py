"""The readers of MDS, Delta Lake and Lance. They use only the public `feedline.ext`."""

from feedline.ext.registry import register_own
from feedline.readers.delta import Delta
from feedline.readers.lance import Lance
from feedline.readers.mds import Mds

for _source in (Mds, Delta, Lance):
    register_own(_source)
