"""Configures lit. Run it as `lit build/test`."""

import os
import sys
from pathlib import Path

import lit.formats

# lit defines `config` before it runs this file.
config = globals()["config"]

config.name = "quipc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test", ".py"]
config.excludes = ["Inputs", "cards", "lit.cfg.py", "python", "runtime"]
config.test_source_root = str(Path(__file__).parent)
config.substitutions.append(("%python", sys.executable))
config.environment["PATH"] = os.pathsep.join([*config.tool_folders, os.environ["PATH"]])
config.environment["QUIPC_CACHE_DIR"] = str(Path(config.test_exec_root, "cache"))
config.environment["LD_LIBRARY_PATH"] = config.cuda_libraries
config.environment["PYTHONDONTWRITEBYTECODE"] = "1"
