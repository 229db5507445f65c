import pytest

from fedglad.core import trust
from fedglad.sweeps.sources import source_digest

MODULES = {
    "mine.__init__": "",
    "mine.losses": "import shared_maths\nclass Loss: ...\n",
    "mine.parts": "",
    "shared_maths": "def scale():\n    from deeper import SCALE\n",
    "deeper": "SCALE = 1\n",
    "unrelated": "",
}


@pytest.mark.parametrize("edited", MODULES)
def test_the_digest_follows_the_package_and_what_it_imports(edited, outside):
    for name, source in MODULES.items():
        outside(name, source)
    trust.admit(["mine.losses:Loss"], ["mine.losses:Loss"])
    before = source_digest("mine.losses:Loss")
    outside(edited, MODULES[edited] + "CHANGED = True\n")
    assert (source_digest("mine.losses:Loss") == before) == (edited == "unrelated")
