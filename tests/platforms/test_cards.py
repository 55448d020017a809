import json

import pytest

from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.platforms import cards, rocm

GIB = 2**30


@pytest.mark.parametrize(
    ("words", "arch", "gib", "units"),
    [
        ("7900xtx", "gfx1100", 24, 96),
        ("AMD Radeon RX 7900 XT", "gfx1100", 20, 84),
        ("rx-7900-GRE", "gfx1100", 16, 80),
        ("rx9070", "gfx1201", 16, 56),
        ("9070 gre", "gfx1201", 12, 48),
        ("Radeon™ AI PRO R9700", "gfx1201", 32, 64),
        ("AMD Instinct MI325X", "gfx942", 256, 304),
        ("mi250x 128GB", "gfx90a", 64, 110),
        ("9060xt16gb", "gfx1200", 16, 32),
        ("Radeon PRO W7800 48 GB", "gfx1100", 48, 70),
        ("Ryzen AI Max+ 395, 128GiB", "gfx1151", 128, 40),
        ("16GB", "gfx1201", 16, 64),
        ("24g", "gfx1100", 24, 96),
        ("22.5GB", "gfx1100", 22.5, 96),
        ("gfx1201:16GB", "gfx1201", 16, 64),
        ("gfx1200", "gfx1200", 8, 32),
        ("gfx1034 4GB", "gfx1034", 4, 80),
        ("gfx942:sramecc+:xnack-", "gfx942", 192, 304),
    ],
)
def test_a_card_is_found_by_its_name_target_or_size(words, arch, gib, units):
    device = cards.find(words).device
    assert (device.arch, device.memory_bytes, device.compute_units) == (arch, gib * GIB, units)


def test_every_product_has_its_own_name_and_agrees_with_its_target():
    for product in cards.PRODUCTS:
        assert product.arch in rocm.KNOWN_ARCHS
        assert cards.find(product.name).device.name == product.name
    for arch, device in rocm.CARDS.items():
        assert cards.find(arch).device == device
        assert cards.find(f"{device.name} {device.memory_bytes // GIB}GB").device == device


@pytest.mark.parametrize(("name", "gib"), [("RX 9060 XT", 8), ("w7800", 32), ("strix halo", 32)])
def test_a_card_of_several_sizes_is_the_smallest_and_says_how_to_get_the_largest(name, gib):
    card = cards.find(name)
    assert card.device.memory_bytes == gib * GIB
    larger = cards.find(card.notes[0].rpartition("--card ")[2])
    assert (larger.device.name, larger.notes) == (card.device.name, ())
    assert larger.device.memory_bytes > gib * GIB


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--card", "7900xtz"], "Did you mean 7900xt"),
        (["--card", "mi300"], "Did you mean mi300x or mi300a?"),
        (["--arch", "gfx1210"], "Did you mean gfx12"),
        (["--card", "rtx4090"], "No card is known as 'rtx4090'"),
        (["--card", ""], "No card is known"),
        (["--memory", "16"], "a memory size (16GB)"),
        (["--memory", "0GB"], "one memory size"),
        (["--card", "9060xt:8GB", "--memory", "16GB"], "one memory size"),
        (["7900xtx"], "say --card '7900xtx'"),
    ],
)
def test_what_is_no_card_is_refused_with_a_hint(words, message, capsys):
    assert main(["doctor", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_target_says_which_card_it_stands_for(capsys):
    assert main(["doctor", "--arch", "gfx1201"]) == 0
    out = capsys.readouterr().out
    assert "gfx1201 stands for the Radeon AI PRO R9700 with 32 GB" in out
    assert "a name: 9070xt, 9070" in out
    assert main(["doctor", "--arch", "gfx1201", "--memory", "12GB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["device"]["name"] == "RX 9070 GRE"
