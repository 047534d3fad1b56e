"""Labels as codes. They are hashes, so that samples that are read apart agree on them with no shared vocabulary."""

import hashlib
import unicodedata
from typing import Any

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))  # a space of no width, and the mark that starts some files


def cleaned(label: Any) -> Any:
    """Text without the differences that no reader can see: stray spaces, and Unicode's two ways to write é."""
    if not isinstance(label, str):
        return label
    return " ".join((label if label.isascii() else unicodedata.normalize("NFC", label.translate(_INVISIBLE))).split())


def label_code(label: Any) -> int:
    if isinstance(label, int | float) and abs(label) < 2**63 and label == int(label):
        return int(label)
    text = label if isinstance(label, bytes) else str(label).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())
