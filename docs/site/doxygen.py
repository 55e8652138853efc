"""An MkDocs hook that adds Doxygen's pages on the C++ headers to the manual."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

DOXYFILE = Path(__file__).with_name("Doxyfile")
ROOT = DOXYFILE.parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The pages join MkDocs' own files, so that links to them are checked."""
    if shutil.which("doxygen") is None:
        raise PluginError("the C++ reference needs Doxygen: sudo apt-get install doxygen")
    with tempfile.TemporaryDirectory() as folder:
        settings = f'{DOXYFILE.read_text()}\nHTML_OUTPUT = "{folder}"\n'
        if subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=ROOT).returncode:
            raise PluginError("Doxygen failed on include/sievelet; its messages are above")
        for page in Path(folder).rglob("*.*"):
            address = f"reference/doxygen/{page.relative_to(folder)}"
            files.append(File.generated(config, address, content=page.read_bytes()))
    return files
