"""What a reader sees of a model that fails at another site: on a desk, on a phone and on paper."""

import base64
import io
import shutil
import subprocess
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
from PIL import Image

from hma_monai.data.names import FOR_EXAMPLE
from hma_monai.metrics.predictions import Provenance
from hma_monai.metrics.settings import MetricSettings
from hma_monai.reporting.evaluation import write_evaluation
from hma_monai.reporting.mistakes import worst_rows, write_mistakes

LONG = "Opacity of the lower lobe with air bronchograms, as reported by the radiologist ON THE "
LABELS = (LONG + "LEFT", LONG + "RIGHT")
GENERAL, OF_SITE, OF_FEW = "Read with care.", "children: Two images were blank.", "With 1% of the labels, none fitted."
ABOUT = Provenance(
    title="Chest",
    facts={"Thresholds and sets": "for a sensitivity of 0.9 and a coverage of 0.9"},
    notes=(f"{GENERAL}{FOR_EXAMPLE}secret_1.png is of secret1.", OF_SITE, OF_FEW),
    settings={"last_setting": "its value"},
)


@pytest.fixture(scope="module")
def results(site, tmp_path_factory):
    """Each image of the children is all one shade, which is its row."""
    root = tmp_path_factory.mktemp("children")
    for row in range(240):
        Image.new("L", (16, 16), row).save(root / f"secret_{row}.png")
    view = np.resize(["AP", "PA", "PA", "PA", "unknown"], 2000)
    home = site(2000, LABELS, prevalence=0.03, gap=1.2, groups={"view": view}, novelty=np.linspace(0, 1, 2000))
    home.logits[view == "AP", 0] += 1.5
    away = site(240, LABELS[:1], 15, setting="ood", dataset="children", root=root, novelty=np.full(240, 2.0))
    return home, away, replace(home, setting="semi_supervised", label_fraction=0.01)


@pytest.fixture(scope="module")
def folder(results, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first try"
    write_evaluation(folder, results, ABOUT, MetricSettings(bootstrap_resamples=100, mistakes=3))
    return folder


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab, folder):
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto((folder / "report.html").as_uri())
    return tab


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_the_failure_comes_first_and_stands_out(page, folder):
    written = date.fromtimestamp((folder / "report.html").stat().st_mtime)
    assert page.inner_text("header") == f"Chest\n\nRun first try, {written}"
    first = page.locator("main p").first
    assert first.inner_text().startswith("On children, out of distribution: The model fails")
    assert "all 240 images are called positive" in first.inner_text()
    assert first.bounding_box()["y"] < 200
    assert "sensitivity of 0.9" in section(page, "Verdict").inner_text()
    table = section(page, "Operating thresholds")
    titles = [title.split()[0] for title in table.locator("thead th").all_inner_texts()][1:]
    cells = table.locator("tbody tr", has_text="children").locator("td")
    styles = cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)")
    marked = [title for title, style in zip(titles, styles, strict=True) if style != styles[0]]
    assert (marked, titles[-1]) == (["Specificity", "PPV"], "NPV")
    assert section(page, "Prediction sets").locator("tr", has_text="children").locator(".alert").count() == 1


def test_a_note_stands_beside_what_it_concerns(page):
    assert page.locator(".notes li").all_inner_texts() == [GENERAL, OF_SITE, OF_FEW]
    assert OF_SITE in page.locator(".verdict", has_text="out of distribution").inner_text()
    assert OF_FEW in section(page, "Fewer labels").inner_text()


def test_another_site_shows_the_classifiers_auroc_and_no_other(page, results):
    from sklearn.metrics import roc_auc_score

    away = results[1]
    cell = section(page, "At another site").locator("tbody tr", has_text="children").locator("td").nth(1)
    assert cell.inner_text().startswith(f"{roc_auc_score(away.truth, away.logits):.3f}")
    detection = section(page, "Unfamiliar images").inner_text()
    assert "Sites told apart" in detection
    assert "AUROC" not in detection


def test_a_subgroup_gap_is_in_the_verdict_and_its_table_is_open(page):
    assert f"{LABELS[0]} by view: specificity is" in section(page, "Verdict").inner_text()
    (shown,) = section(page, "Subgroups").locator("table:visible").all()
    assert shown.locator("tbody th").all_inner_texts() == ["view: AP", "view: PA", "view: unknown"]
    assert shown.locator("tr", has_text="view: AP").locator(".alert").count() == 1
    section(page, "Subgroups").locator("summary").first.click()
    assert section(page, "Subgroups").locator("table:visible").count() == 2


def test_a_phone_shrinks_no_figure_and_keeps_the_row_names(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.images].every(one => one.width >= one.naturalWidth - 1 && one.width < 360)")
    box = section(page, "Summary").locator(".scroll")
    name, before = box.locator("tbody th").first, box.locator("tbody th").first.bounding_box()
    assert box.evaluate("box => { box.scrollLeft = 9999; return box.scrollLeft }") > 200
    assert name.bounding_box()["x"] == pytest.approx(before["x"], abs=1)
    assert before["width"] < 390 / 2


def test_a_print_is_complete(page, results):
    page.set_viewport_size({"width": 700, "height": 800})  # A4 within its margins
    page.emulate_media(media="print")
    hidden, width = page.locator("table:not(:visible)").count(), page.evaluate("document.documentElement.scrollWidth")
    page.emulate_media(media="null")
    assert (hidden, width) == (0, 700)
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext")
    text = subprocess.run(["pdftotext", "-", "-"], input=page.pdf(format="A4"), capture_output=True, check=True).stdout
    assert f"{results[0].thresholds[0]:.3g}".encode() in text
    assert b"its value" in text
    assert text.count(b"view: unknown") >= 2


def test_each_figure_is_a_named_file_that_holds_all_its_text(page, folder):
    names = page.locator("figcaption").all_inner_texts()
    assert sorted(names) == sorted(f"figures/{path.name}" for path in (folder / "figures").iterdir())
    for name, label in zip([name for name in names if "/roc_" in name], LABELS, strict=True):
        page.goto((folder / name).as_uri())
        text = " ".join(" ".join(page.locator("text").all_text_contents()).split())
        assert label in text
        assert "home: AUROC 0." in text
        assert page.evaluate("""() => {
            const edge = document.documentElement.getBoundingClientRect();
            return [...document.querySelectorAll('text')].map(text => text.getBoundingClientRect()).every(
                box => box.left >= edge.left && box.right <= edge.right && box.bottom <= edge.bottom && box.height > 10)
        }""")


def test_a_rare_labels_reliability_diagram_fills_its_panel(page, folder):
    name = [name for name in page.locator("figcaption").all_inner_texts() if "/reliability_" in name][1]
    page.goto((folder / name).as_uri())
    dots = page.locator("use[style*='fill: #0072b2']")
    places = np.array(dots.evaluate_all("dots => dots.map(dot => dot.getBoundingClientRect().x)"))
    assert len(places) >= 5
    assert np.ptp(places) > 120  # of 250 px


def test_the_report_leads_to_the_private_page_and_shows_none_of_it(page, folder, results):
    assert not any(mark in (folder / "report.html").read_text() for mark in ("secret", "image/jpeg"))
    assert (folder / "mistakes.html").stat().st_mode & 0o077 == 0
    page.get_by_role("link", name="mistakes.html").click()
    away = results[1]
    worst = np.argsort(np.where(away.truth == 0, -away.logits, np.inf)[:, 0])[:3]
    assert page.locator("figure .note").all_inner_texts() == list(away.images[worst])
    addresses = page.evaluate("[...document.images].filter(image => image.naturalWidth).map(image => image.src)")
    pictures = [Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))) for address in addresses]
    assert [picture.getpixel((0, 0)) for picture in pictures] == pytest.approx(list(worst), abs=1)
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate("for (const image of [...document.images]) image.after(image.cloneNode())")  # room for a second
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_mistakes_by_hand(site):
    result = site(
        6,
        logits=np.array([[-3.0], [-5], [-4], [2], [1], [4]]),
        truth=np.array([[1.0], [1], [1], [1], [0], [np.nan]]),
        patients=np.array(list("abbcde")),
        thresholds=np.array([0.5]),
    )
    assert {kind: list(rows) for kind, rows in worst_rows(result, "finding").items()} == {
        "Missed": [1, 0],
        "False alarms": [4],
    }


def test_the_private_page_can_be_left_out_and_survives_a_lost_image(results, tmp_path):
    assert not write_mistakes(tmp_path, results, 0).blocks
    assert not list(tmp_path.iterdir())
    write_mistakes(tmp_path, [replace(results[1], root=tmp_path)], 1)
    assert "cannot be read" in (tmp_path / "mistakes.html").read_text()


def test_a_second_evaluation_leaves_none_of_the_firsts_files_but_keeps_the_users(results, folder, tmp_path):
    again = shutil.copytree(folder, tmp_path / "again")
    (again / "figures" / "mine.svg").write_text("<svg/>")
    for output in (again, tmp_path / "fresh"):
        write_evaluation(output, results[:1], ABOUT, MetricSettings(bootstrap_resamples=20))
    first, second, fresh = (
        {path.relative_to(root).as_posix() for path in root.rglob("*")} for root in (folder, again, tmp_path / "fresh")
    )
    assert {"mistakes.html", "ood_detection.csv"} < first - fresh
    assert second == fresh | {"figures/mine.svg"}
