"""What the sections of `bench.py` share: its stores, and the commands that it times."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import stores
from measuring import timed, warm
from stores import HERE

CLI = Path(sys.executable).with_name("receipt-audit")


class Runner:
    def __init__(self, options):
        self.options, self.root, self.out = options, options.dir, options.dir / "out"
        self.cli = CLI

    def store(self, kind, count, **more):
        self.count = (
            max(int(count * self.options.scale) // 1000, 1) * 1000 if count >= 1000 else count
        )
        return stores.store(self.root, kind, self.count, **more)

    def run(self, folder, *more, paths=("archive",), policy=None, fresh=True, **expected):
        if fresh:
            shutil.rmtree(self.out, ignore_errors=True)
        warm(*(folder / path for path in paths))
        timing = timed(
            self.cli,
            "run",
            *(folder / p for p in paths),
            "--trust",
            policy or folder / "policy.toml",
            "--out",
            self.out,
            "--json",
            *more,
        )
        summary = json.loads(timing.output)
        assert {name: summary[name] for name in expected} == expected, summary
        return timing

    def query(self, sql):
        return [
            json.loads(line)
            for line in timed(CLI, "query", self.out, sql, "--json").output.splitlines()
        ]

    def peer(self, folder, *flags):
        if not (home := self.root / "peer").exists():
            home.mkdir()
            for name in ("package.json", "peer.mjs"):
                shutil.copy(HERE / name, home)
            subprocess.run(
                ["npm", "install", "--silent", "--no-package-lock"], cwd=home, check=True
            )
        warm(folder / "archive")
        timing = timed(self.options.node, home / "peer.mjs", folder, *flags)
        assert json.loads(timing.output)["invalid"] == self.count // 1000
        return timing
