"""Where the bytes are: users' files behind one interface, and the caches' shared memory."""

from feedline.storage.interface import Bytes, File, Storage
from feedline.storage.local import LocalStorage

__all__ = ["Bytes", "File", "LocalStorage", "Storage"]
