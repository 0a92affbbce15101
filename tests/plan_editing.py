"""Changing a plan as another writer of the documented format could."""

import hashlib
import json
import re


def signed(data):
    blank = re.sub(rb"sha256:[0-9a-f]{64}", b"sha256:" + b"0" * 64, data, count=1)
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1)


def edited(data, edit):
    """The plan after `edit` has changed its network in place."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    network = json.loads(header["__metadata__"]["network"])
    edit(network)
    header["__metadata__"]["network"] = json.dumps(network)
    text = json.dumps(header).encode()
    return signed(len(text).to_bytes(8, "little") + text + data[end:])
