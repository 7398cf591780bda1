"""What `make docs` adds to these pages: the README, the files that they link to, and the API."""

import pkgutil
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
LINKED = (
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "benchmarks/*.py",
    "configs/*",
    "examples/*.*",
)
MODULES = ["pullback"] + [
    module.name
    for module in pkgutil.iter_modules([str(ROOT / "src/pullback")], "pullback.")
    if "._" not in module.name
]


def on_config(config):
    config.nav.append({"API reference": [f"reference/{module}.md" for module in MODULES]})


def on_files(files, config):
    def add(name, **source):
        files.append(File.generated(config, name, **source))

    add("index.md", abs_src_path=str(ROOT / "README.md"))
    for path in (path for pattern in LINKED for path in ROOT.glob(pattern)):
        add(path.relative_to(ROOT).as_posix(), abs_src_path=str(path))
    for module in MODULES:
        add(f"reference/{module}.md", content=f"---\ntitle: {module}\n---\n::: {module}\n")
    return files


def on_page_markdown(markdown, page, **_):
    """In the site, the pages and the root of the repository are one folder."""
    if page.file.src_uri.startswith("reference/"):
        return markdown
    return markdown.replace("](../", "](").replace("](docs/", "](")
