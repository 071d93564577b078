"""File names and class names in messages and figures."""

import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import make_solid_image, save_image
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from signs_and_steering import cli, console, fonts
from signs_and_steering.console import UserError
from signs_and_steering.signs import annotation, figures, prediction
from signs_and_steering.signs.dataset import Example, decode_examples
from signs_and_steering.signs.detector import Detection

# Unicode never assigns these two code points, so no installed font has them.
MISSING_CHARACTER, TEST_FONT_CHARACTER = "\ufdd0", "\ufdd1"


def test_log_replaces_control_characters_and_keeps_lines(capsys):
    console.log("a\x1b[2Jb\rc\x9bd\u202ee\udcfff:\n  止まれ")
    assert capsys.readouterr().err == "a [2Jb c d e f:\n  止まれ\n"


@pytest.mark.parametrize("error_type", [UserError, OSError])
def test_error_exit_replaces_control_characters_and_keeps_lines(error_type):
    @cli.define_command
    def raise_error(arguments):
        raise error_type(f"cannot read {arguments[0]}.\n  Try again")

    with pytest.raises(SystemExit) as exit_info:
        raise_error(["a\x1b\x07b"])
    assert exit_info.value.code == "error: cannot read a b.\n  Try again"


def test_skipped_file_is_logged_on_one_line(capsys):
    path = Path("a\nb\x1b.png")
    assert prediction.find_input_files([path]) == prediction.classify_files(None, [path]) == []
    assert list(decode_examples([Example("", path, 0, "")])) == []
    assert ["a b .png" in line for line in capsys.readouterr().err.splitlines()] == [True] * 3


@pytest.fixture
def installed_font(monkeypatch):
    """Install a font in which TEST_FONT_CHARACTER is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(TEST_FONT_CHARACTER): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=1000, descent=0)
    builder.setupNameTable({"familyName": "Square", "styleName": "Regular"})
    builder.setupOS2(usWeightClass=400)
    builder.setupPost()
    builder.save("square.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont(Path("square.ttf").absolute())
    fonts._list_families.cache_clear()
    yield
    fonts._list_families.cache_clear()


@pytest.mark.parametrize("name", ["Vorfahrt über", "Стоп", "توقف", "a|b $x$ <b>"])
def test_get_class_label_keeps_drawable_name(name):
    assert fonts.get_class_label(name, 3) == name
    assert fonts.get_class_label(name + MISSING_CHARACTER, 3) == "class 3"


def test_render_text_falls_back_to_installed_font(installed_font):
    assert fonts.get_class_label(f"a{TEST_FONT_CHARACTER}", 3) == f"a{TEST_FONT_CHARACTER}"
    assert np.sum(fonts.render_text(TEST_FONT_CHARACTER, 20) > 127) == pytest.approx(20 * 20, rel=0.1)


def test_draw_detections_uses_number_for_illegible_name():
    def draw_label(name):
        detection = Detection(np.array([10.0, 10, 40, 40]), 1, np.ones(1), class_id=0, probability=1)
        return annotation.draw_detections(make_solid_image(0), [detection], [name])

    assert np.array_equal(draw_label(MISSING_CHARACTER), draw_label("class 0"))
    assert not np.array_equal(draw_label("توقف"), draw_label("class 0"))
    assert draw_label(" ").shape == make_solid_image(0).shape


def test_plot_top5_draws_only_legible_text(installed_font, monkeypatch):
    families = {}

    def record_families(figure, *_, **__):
        families.update({text.get_text(): text.get_fontfamily() for text in figure.findobj(Text)})

    monkeypatch.setattr(Figure, "savefig", record_families)
    save_image(file_name := f"{MISSING_CHARACTER}.png", make_solid_image(0))
    names = ["Стоп", MISSING_CHARACTER, TEST_FONT_CHARACTER]
    top5 = [{"class_id": class_id, "name": name, "probability": 0.3} for class_id, name in enumerate(names)]
    figures.plot_top5(Path(), [{"file": file_name, "unsure": False, "no_known_sign": 0, "top5": top5}])
    assert {"image 1", "Стоп", "class 1"} < families.keys()
    assert families[TEST_FONT_CHARACTER] == ["DejaVu Sans", "Square"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject a file name that is not valid Unicode")
def test_plot_top5_accepts_undecodable_file_name():
    save_image(file_name := "caf\udce9.png", make_solid_image(0))
    top5 = [{"class_id": 0, "name": "Stop", "probability": 1}]
    figures.plot_top5(Path(), [{"file": file_name, "unsure": False, "no_known_sign": 0, "top5": top5}])
    assert Path("top5.jpg").exists()
