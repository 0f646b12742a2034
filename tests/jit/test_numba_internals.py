import re
from pathlib import Path

import latentia as lt

SOURCE_DIRECTORY = Path(lt.__file__).parent
PRIVATE_NUMBA_API = re.compile(
    r"\bnumba\.(core|np|cpython|_[a-z])|from numba[\w.]* import .*\b(core|_\w+)\b"
    r"|\b(_nrt|_defn|cgutils)\b|\.make_array\("
)


def test_private_numba_api_is_confined_to_one_module():
    paths = [path for path in SOURCE_DIRECTORY.rglob("*.py") if PRIVATE_NUMBA_API.search(path.read_text("utf-8"))]
    assert paths == [SOURCE_DIRECTORY / "jit" / "numba_internals.py"]
