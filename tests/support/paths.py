from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
SITE = BUILD / "test/site"
CUBINS = BUILD / "test/cubins"
