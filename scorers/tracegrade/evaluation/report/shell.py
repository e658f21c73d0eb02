"""What every HTML page shares: one file that holds its data, style and script, and may load nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from tracegrade.evaluation.runs.records import encode


def assemble(package: str, data: Any, scripts: Sequence[str] = ()) -> str:
    """The page made of a package's `page.html`, `page.css` and `page.js`, each inside or after the shell's own.

    `scripts` are more of the package's files, which run before `page.js`.
    """
    frame, shared_style, shared_script = _parts(__package__, "shell")
    body, style, script = _parts(package, "page")
    script = "".join([shared_script, *(_read(package, name) for name in scripts), script])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Users' text reaches the page only as JSON, in which no "<" is left to end the element.
    text = encode(data).decode().replace("<", "\\u003c")
    return frame.format(body=body, style=shared_style + style, script=script, digest=digest, data=text)


def _parts(package: str, stem: str) -> list[str]:
    return [_read(package, f"{stem}.{kind}") for kind in ("html", "css", "js")]


def _read(package: str, name: str) -> str:
    return (files(package) / name).read_text(encoding="utf-8")
