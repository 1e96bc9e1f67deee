"""Where a file or a folder is: from what a user typed to a location."""

import os
import re
from pathlib import Path

from agnoload.files.access import Access, local_path
from agnoload.files.remote.url import Url

PathLike = str | os.PathLike[str]
Location = Path | Url
"""Code that may meet either uses only the members of `Url`, which a `Path` has too."""


def locate(name: PathLike | Location, access: Access | None = None) -> Location:
    """The absolute location of a path or a URL, with `~` expanded. A `Url` stays as it is.

    >>> locate("file:///data/my%20corpus").name, locate("gs://corpus/web/") / "manifest.json"
    ('my corpus', Url('gs://corpus/web/manifest.json'))
    """
    if isinstance(name, Url):
        return name
    text = os.fspath(name)
    if cut := re.match(r"(gs|gcs|s3|s3a|az|abfss?|hf|https?|file):/(?!/)", text):
        if cut[1] == "file":
            return locate(f"file:///{text[cut.end() :]}")
        shown = re.sub(r"(?<=:/)[^/]*@|\?.*", "", text)  # A password or a query is a credential.
        raise ValueError(
            f"{shown} looks like a URL that has lost a slash, as happens in a "
            f"pathlib.Path. Pass a string that starts with {cut[1]}://."
        )
    return local_path(text) or Url.parse(text, access or Access())
