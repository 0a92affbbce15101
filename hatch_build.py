"""Compiles Ferrule's own native libraries into a wheel or an editable install.

With them, a first call has only its kernel to compile, and an exported library needs no compiler.
"""

import shutil
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ABI = [
    f"plugins/native/{name}.cpp"
    for name in ("constants", "definition", "evaluate", "fields", "library", "rules")
]
# The name and the sources that each call of `build_library` has. The others link the runtime.
RUNTIME = "ferrule"
LIBRARIES = {
    RUNTIME: ["runtime/native/*.cpp"],
    "ferrule_plugins": ["plugins/native/on_demand.cpp", *ABI],
    "ferrule_calls": ["plugins/native/direct_call.cpp"],
    "ferrule_checker": ["runtime/checker/*.cpp"],
    "ferrule_tensorrt": ["hosts/tensorrt/harness/*.cpp", *ABI],
    "ferrule_torch": ["hosts/torch/*.cpp"],
    "engine": ["engine/native/*.cpp"],
}


class NativeLibraries(BuildHookInterface):
    def initialize(self, version, build_data):
        sys.path.insert(0, str(Path(self.root, "src")))
        from ferrule.compiler import native, toolchain
        from ferrule.errors import ToolchainError

        self._scratch = Path(tempfile.mkdtemp(prefix="ferrule-build-"))
        try:
            toolchain.host_compiler()
        except ToolchainError as error:
            self.app.display_warning(f"The native libraries will be compiled on first use: {error}")
            return

        def build(name, link=()):
            patterns = LIBRARIES[name]
            sources = [path for each in patterns for path in sorted(toolchain.PACKAGE.glob(each))]
            return native.prebuild_library(self._scratch, name, sources, link=link)

        runtime = build(RUNTIME)
        with ThreadPoolExecutor() as pool:
            others = pool.map(lambda name: build(name, [runtime]), LIBRARIES.keys() - {RUNTIME})
            built = sorted([runtime, *others])

        if version == "editable":
            shutil.rmtree(native.PREBUILT, ignore_errors=True)
            shutil.copytree(self._scratch, native.PREBUILT)
            native.PREBUILT.chmod(0o755)
        else:
            home = native.PREBUILT.relative_to(toolchain.PACKAGE.parent)
            build_data["force_include"] |= {str(path): str(home / path.name) for path in built}
        # They use only Python's stable ABI, so one wheel serves every version.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self._scratch)
