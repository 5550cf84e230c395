"""An MkDocs hook that puts the pages of the repository's root into the site.

Links are written for the repository, where those pages lie above the others. In the site they lie side by side.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
IN_SITE = {
    "README.md": "overview.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "license.txt",
}
LINK = re.compile(rf"(?<=\]\()(?:docs/|(?:\.\./)?({'|'.join(map(re.escape, IN_SITE))}))")


def on_files(files, config):
    for name, uri in IN_SITE.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, **_):
    return LINK.sub(lambda link: IN_SITE.get(link[1], ""), markdown)
