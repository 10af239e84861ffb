"""The page in a real browser, used as a clinician would. All tests share one Chromium."""

import json
import re
import shutil
from datetime import UTC, datetime

import numpy as np
import pydicom
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from hma_monai.data.datasets import list_images

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
TOKEN, NEW_TOKEN = "a-token-for-these-tests", "another-token-for-these-tests"
ODD_LABEL, ODD_IMAGE = "<b>Nodule</b>", "ward 7/<i>ré&sumé#1.png"
YES_NO, NO_NO = {"Cardiomegaly": 1, ODD_LABEL: 0}, {"Cardiomegaly": 0, ODD_LABEL: 0}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the page needs chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


class Tab:
    def __init__(self, page):
        self.page, self.status = page, page.locator("#status")

    def idle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.idle()

    def log_in(self, name=None, token=None):
        for field, text in (("#reader-name", name), ("#token", token)):
            if text:
                self.page.fill(field, text)
        self.page.keyboard.press("Enter")

    def shows(self, image):
        expect(self.page.locator("#name")).to_have_text(re.compile(f"^{re.escape(image)}( ·|$)" if image else "."))
        self.idle()

    def open(self, image):
        self.page.evaluate("image => location.hash = new URLSearchParams({ image })", image)
        self.shows(image)

    def ask(self, key, button):
        """Press a key that would leave unsaved answers behind, and answer the question."""
        self.page.keyboard.press(key)
        self.page.get_by_role("button", name=button).click()
        self.idle()

    def mode(self, name):
        self.page.select_option("#mode", label=name)
        self.idle()

    @property
    def image(self):
        return self.page.inner_text("#name").split(" · ")[0]

    def marked(self, state):
        return self.page.locator(f"#questions .{state} input").evaluate_all("all => all.map(each => each.ariaLabel)")

    def pixels(self, pane="main"):
        """A row through the middle of the pane, in red, without what lies beside the picture."""
        code = """async canvas => {
            await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
            return [...canvas.getContext("2d").getImageData(0, canvas.height >> 1, canvas.width, 1).data];
        }"""
        row = np.reshape(self.page.locator(f"#{pane} canvas").evaluate(code), (-1, 4))
        return row[row[:, 3] == 255, 0]


@pytest.fixture
def visit(browser, server):
    """Opens the page in a browser of its own. No script may fail, and nothing may be asked of another server."""
    contexts, errors, requests = [], [], []

    def start(reader="Anna", token=None, **options):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}, **options))
        tab = Tab(contexts[-1].new_page())
        tab.page.on("pageerror", lambda error: errors.append(error))
        tab.page.on("request", lambda request: requests.append(request.url))
        tab.page.goto(server.url)
        if reader:
            tab.log_in(reader, token)
            tab.shows("")
        return tab

    yield start
    for context in contexts:
        context.close()
    assert not errors and all(url.removeprefix("blob:").startswith(server.url) for url in requests)


@pytest.fixture
def films(chest_phantoms, tmp_path):
    """Makes a folder of `count` images named IM0001 and so on. The model has no cause to abstain on them."""

    def make(count=6, name="studies", first=0):
        (folder := tmp_path / name).mkdir()
        for number, path in enumerate(list_images(chest_phantoms).paths()[first : first + count], 1):
            shutil.copy(path, folder / f"IM{number:04}.png")
        return folder

    return make


def test_two_readers_get_different_images_and_neither_overwrites_the_other(server, visit, films):
    server.start(folder := films())
    anna = visit("Anna")
    first = anna.image
    server.start(folder)
    ben = visit("Ben")
    assert ben.image != first
    offered = {ben.press("n") or ben.image for _ in range(6)}
    assert len(offered) == 5 and first not in offered

    ben.open(first)
    expect(ben.page.locator("#notice")).to_contain_text("Anna also has this image open")
    anna.press("1", "o", "Enter")
    ben.press("o", "Enter")
    expect(ben.status).to_contain_text("Not saved. Anna changed the answers")
    assert (
        server.answers() == [(first, "Anna", YES_NO)] and ben.image == first and ben.marked("unsaved") == ["no", "no"]
    )
    ben.press("Enter")
    assert server.answers() == [(first, "Anna", YES_NO), (first, "Ben", NO_NO)]
    assert server.table().loc[first].tolist() == ["cannot tell", "0"]
    expect(ben.status).to_contain_text("Readers disagree on Cardiomegaly, so the table does not hold your answer")
    entry = json.loads((server.folder / "answers.jsonl").read_text().splitlines()[-1])
    assert abs(datetime.now(UTC) - datetime.fromisoformat(entry["time"])).days == 0
    anna.press("b")
    expect(anna.page.locator(".readings").first).to_have_text(re.compile(r"Anna: yes \(.+\); Ben: no \(.+\)"))


def test_a_suggestion_becomes_a_label_only_by_a_deliberate_act(server, visit, films):
    server.start(films())
    tab = visit()
    first, suggested = tab.image, tab.marked("suggested")
    assert len(suggested) == 2 and not tab.page.locator("#questions :checked").count()
    tab.press("Enter")
    expect(tab.status).to_contain_text("you have not answered Cardiomegaly")
    tab.press("a")
    for pause in (0, 300, 300):
        tab.page.keyboard.press("Enter")
        tab.page.wait_for_timeout(pause)
    tab.idle()
    tab.page.dblclick("#save")
    tab.idle()
    answers = dict(zip(NO_NO, (int(word == "yes") for word in suggested), strict=True))
    assert server.answers() == [(first, "Anna", answers)] and tab.image != first and not tab.marked("unsaved")
    tab.page.click("#accept")
    tab.page.keyboard.down("Enter")  # and held, so that it repeats
    tab.idle()
    tab.press("a")
    tab.page.keyboard.down("Enter")
    tab.idle()
    assert len(server.answers()) == 2 and len(tab.marked("unsaved")) == 2


def test_answers_belong_to_the_picture_and_not_to_its_name(server, visit, films):
    server.start(folder := films())
    tab = visit()
    labelled = tab.image
    tab.press("1", "o", "Enter", "o")
    server.start(films(name="another hospital", first=20))
    for _ in range(2):
        tab.press("Enter")
        expect(tab.status).to_contain_text(f"Not saved. On the server, {tab.image} is now a different picture")
    assert not server.answers()
    (folder / labelled).rename(folder / "renamed.png")
    server.start(folder)
    tab.press("Enter")
    tab.open("renamed.png")
    assert tab.marked("saved") == ["yes", "no"] and server.table().loc["renamed.png"].tolist() == ["1", "0"]
    assert len(server.table()) == 2


def test_the_screen_shows_what_the_table_holds_and_nothing_is_dropped_unasked(server, visit, films):
    server.start(films())
    tab = visit()
    first, held = tab.image, []
    tab.press("o")
    tab.page.route("**/view/save*", lambda route: held.append(route), times=1)
    tab.page.keyboard.press("Enter")
    tab.page.keyboard.press("1")  # while the save is under way
    tab.page.get_by_role("radio", name="yes").last.click()
    assert tab.marked("unsaved") == ["no", "no"]
    held[0].continue_()
    tab.idle()
    assert server.answers() == [(first, "Anna", NO_NO)] and not tab.marked("unsaved")

    tab.press("b", "1")
    assert (tab.marked("unsaved"), tab.marked("saved")) == (["yes"], ["no"])
    looks = "all => all.map(each => getComputedStyle(each)).map(each => each.backgroundColor + each.borderStyle)"
    assert len(set(tab.page.locator("#legend span").evaluate_all(looks))) == 3
    tab.ask("n", "Stay")
    tab.page.keyboard.press("n")
    tab.press("Enter")  # which stays
    tab.page.evaluate("location.hash = 'image=IM0006.png&'")
    tab.page.get_by_role("button", name="Stay").click()
    tab.idle()
    with tab.page.expect_event("dialog") as asked:
        tab.page.evaluate("setTimeout(() => location.reload())")
    asked.value.dismiss()
    assert asked.value.type == "beforeunload" and tab.image == first and tab.marked("unsaved") == ["yes"]
    tab.ask("n", "Discard them")
    assert tab.image != first and server.table().loc[first].tolist() == ["0", "0"]
    tab.press("b", "1")
    tab.ask("n", "Save them")
    assert tab.image != first and server.table().loc[first].tolist() == ["1", "0"]


def test_the_next_reader_inherits_nothing_and_stray_keys_answer_nothing(server, visit, films):
    server.start(films())
    tab = visit("Anna")
    first = tab.image
    tab.page.dispatch_event("body", "keydown", {"key": "End", "code": "Numpad1"})  # Shift and 1, on Windows
    assert not tab.marked("unsaved")
    tab.page.focus("#mode")
    tab.press("s", "1", "o", "Escape", "Enter", "b")  # the list would take S for "second reading"
    assert tab.page.input_value("#mode") == "epistemic" and tab.marked("saved") == ["yes", "no"]
    tab.page.click("#reader")
    tab.page.check("#blind")
    tab.log_in("Ben")
    tab.shows("")
    tab.open(first)
    assert not tab.page.locator("#questions :checked").count() and not server.loop.labels.seen["Ben"]


def test_a_second_reading_does_not_erase_an_answer_without_a_name(server, visit, films):
    server.start(films(1), blind_share=1).loop.save_label("IM0001.png", YES_NO)
    tab = visit(None)
    tab.log_in("Ben")
    expect(tab.page.locator("#finished")).to_be_visible()
    tab.idle()
    tab.open("IM0001.png")
    expect(tab.page.locator("#notice")).to_contain_text("others' answers stay hidden")
    tab.mode("second reading")
    tab.press("o", "Enter")
    assert server.table().loc["IM0001.png"].tolist() == ["cannot tell", "0"]
    tab.mode("most uncertain")
    tab.page.reload()
    expect(tab.page.locator(".readings").first).to_have_text(re.compile(r"no name: yes \(.+\); Ben: no, blind"))
    tab.idle()
    assert tab.marked("saved") == ["no"]  # the disputed question is open again
    tab.press("o", "Enter")
    assert server.table().loc["IM0001.png"].tolist() == ["0", "0"] and not server.loop.labels.votes.disputed


def test_any_labelled_image_can_be_found_and_corrected(server, visit, make_studies):
    server.start(make_studies()[0])
    tab, images = visit(), []
    tab.open(ODD_IMAGE)
    for _ in range(5):
        images.append(tab.image)
        tab.press("o", "Enter")
    tab.press(*"bbb", "Shift+1", "Enter")
    assert server.answers()[-1] == (images[2], "Anna", NO_NO | {"Cardiomegaly": None})
    current = tab.image
    tab.page.reload()
    tab.shows(current)

    tab.press("w")
    links = tab.page.locator("#rows a")
    expect(tab.page.locator("#found")).to_have_text("1–50 of 80")
    tab.page.click("#later")
    expect(links).to_have_count(30)
    for show, expected in (("labelled", images), ("unsure", [images[2]]), ("others", []), ("mine", images)):
        tab.page.select_option("#show", show)
        expect(links).to_have_text(sorted(expected))
    tab.page.fill("#words", "RÉ&S anna")
    expect(links).to_have_text([ODD_IMAGE])
    links.press("Enter")
    tab.shows(ODD_IMAGE)
    assert tab.marked("saved") == ["no", "no"] and not tab.page.locator("b, i").count()
    assert ODD_LABEL in tab.page.inner_text("#questions")

    other = visit(None)
    other.page.goto("about:blank")
    other.page.goto(tab.page.url)
    other.log_in("Ben")
    other.shows(ODD_IMAGE)
    assert not other.marked("saved")


def test_the_viewer_has_the_full_resolution_and_depth(server, visit, films, write_dicom):
    folder, stripes = films(1), np.tile(np.array([0, 255], np.uint8), (2848, 2144))
    Image.fromarray(stripes).convert("RGB").save(folder / "photograph.jpg", quality=100)
    ramp = np.tile(np.arange(1024, dtype=np.uint16) * 4, (1024, 1))
    faint = np.where(np.arange(1024) % 1023, 32768 + np.arange(1024) // 8, np.arange(1024) * 64).astype(np.uint16)
    Image.fromarray(np.tile(faint, (1024, 1))).save(folder / "faint.png")
    write_dicom(folder / "film.dcm", Image.new("L", (8, 8)), "7")
    film = pydicom.dcmread(folder / "film.dcm")
    film.set_pixel_data(ramp, "MONOCHROME2", 12)
    film.WindowCenter, film.WindowWidth = 2048, 2048
    film.save_as(folder / "film.dcm")
    server.start(folder)
    tab = visit()

    tab.open("photograph.jpg")
    assert np.ptp(tab.pixels()[5:-5]) < 20  # averaged, where sampling would show a moiré
    tab.press("z")
    before = tab.pixels()
    assert tab.page.inner_text("#zoom") == "100%" and (np.abs(np.diff(before)) > 240).all()
    tab.page.mouse.move(400, 300)
    tab.page.mouse.down()
    tab.page.mouse.move(401, 300)
    tab.page.mouse.up()
    np.testing.assert_array_equal(tab.pixels()[1:], before[:-1])
    tab.press("i")
    np.testing.assert_array_equal(tab.pixels()[1:], 255 - before[:-1])
    tab.page.mouse.wheel(0, -150)
    expect(tab.page.locator("#zoom")).to_have_text("141%")

    tab.open("faint.png")
    assert np.ptp(tab.pixels()[5:-5]) <= 1
    tab.page.locator("#window").fill("-6")
    assert len(set(tab.pixels()[5:-5])) > 25  # of 128 levels, which 8 bits would hold as one

    tab.press("Escape")  # the slider would take the arrows
    tab.open("film.dcm")
    shown = tab.pixels()
    values = (np.arange(len(shown)) + 0.5) / len(shown) * 4096
    np.testing.assert_allclose(shown, 255 * ((values - 1024) / 2048).clip(0, 1), atol=2)
    tab.press(*["Shift+ArrowRight"] * 4)  # twice as wide, which shows what the file's own window clips
    np.testing.assert_allclose(tab.pixels(), 255 * values / 4096, atol=2)
    tab.press("f")
    np.testing.assert_array_equal(tab.pixels(), shown)


def test_a_finished_folder_says_where_its_labels_are(server, visit, films):
    server.start(films(2))
    tab = visit()
    tab.press("o", "Enter", "1", "o", "Enter")
    tab.page.goto("about:blank")
    tab.page.goto(server.url)
    expect(tab.page.locator("#finished")).to_contain_text("Every image is labelled")
    expect(tab.page.locator("#finished")).to_contain_text(str(server.folder / "labels.csv"))
    with tab.page.expect_download() as download:
        tab.page.get_by_role("button", name="Download labels.csv").click()
    assert download.value.path().read_bytes() == (server.folder / "labels.csv").read_bytes()
    assert len(server.table()) == 2


def test_retraining_is_told_in_words_and_kept(server, visit, make_studies):
    folder, truth = make_studies()
    server.start(folder)
    tab = visit()
    tab.press("r")
    expect(tab.status).to_contain_text("nothing to learn from yet")
    for image in list(truth)[:40]:
        server.loop.save_label(image, {name: 1 - answer for name, answer in truth[image].items()})
    tab.press("r", "n")
    expect(tab.page.locator("#round")).to_contain_text("Cardiomegaly: better than the previous model (")
    server.start(folder)
    tab.page.reload()
    expect(tab.page.locator("#round")).to_contain_text("40 images, 40 of them new. The new model is now in use")
    tab.idle()
    tab.press("r")
    expect(tab.status).to_contain_text("No label has changed since the last retraining")
    assert len(server.loop.history.rounds) == 1


def test_trouble_with_the_token_or_the_connection_is_explained(server, visit, films):
    server.start(folder := films(), TOKEN)
    tab = visit(None)
    problem = tab.page.locator("#login-problem")
    tab.log_in("Anna", "a-wrong-token")
    expect(problem).to_contain_text("That is not this server's token")
    tab.log_in(token=TOKEN.replace("-", "–"))
    expect(problem).to_contain_text("A token cannot hold “–”")
    tab.page.reload()
    tab.log_in("Anna", f" {TOKEN} ")
    tab.shows("")

    first = tab.image
    tab.press("1", "o")
    server.start(folder, NEW_TOKEN)
    tab.page.keyboard.press("Enter")
    expect(problem).to_contain_text("The server's token has changed. Not saved.")
    tab.log_in(token=NEW_TOKEN)
    expect(tab.status).to_contain_text("Your answers are not saved yet")
    assert tab.marked("unsaved") == ["yes", "no"] and not server.answers()

    server.stop()
    tab.press("Enter")
    expect(tab.status).to_contain_text("Your answers may not be saved. The server did not answer")
    server.start(folder, NEW_TOKEN)
    tab.page.route("**/view/save*", lambda route: (route.fetch(), route.abort()), times=1)  # only the reply is lost
    tab.press("Enter")
    expect(tab.status).to_contain_text("saving again is safe")
    tab.page.route("**/view/case*", lambda route: route.abort(), times=1)
    tab.press("Enter")
    expect(tab.status).to_contain_text(f"Saved {first}: Cardiomegaly yes, {ODD_LABEL} no. The server did not answer")
    assert server.answers() == [(first, "Anna", YES_NO)] and tab.marked("saved") == ["yes", "no"]


def test_grades_side_by_side_by_touch_and_by_keyboard(server, visit, graded, fundus_phantoms, tmp_path):
    (folder := tmp_path / "studies").mkdir()
    for name, path in zip("abcd", list_images(fundus_phantoms).paths(), strict=False):
        shutil.copy(path, folder / f"{name}.png")
    (folder / "labels.csv").write_text("image,patient,study\na.png,p,1\nb.png,p,2\nc.png,p,1\nd.png,q,3\n")
    server.start(folder, model=graded)
    tab = visit(has_touch=True)
    tab.open("a.png")
    *grades, referable = server.loop.predict("a.png")
    assert tab.marked("suggested") == [row["label"][-1] for row in grades if row["positive"]]
    figures = re.findall(r"([\d.]+)%", tab.page.inner_text("#questions"))
    expected = [*(row["probability"] for row in (*grades, referable)), referable["threshold"]]
    np.testing.assert_allclose(np.array(figures, float) / 100, expected, atol=0.005)
    expect(tab.page.locator("#related button")).to_have_text(["same study", "same patient"])
    tab.page.get_by_role("button", name="Compare with c.png").tap()
    tab.page.get_by_role("radio", name="cannot tell").tap()
    expect(tab.page.locator("#beside-name")).to_have_text("c.png")
    beside = next(filter(len, (tab.pixels("beside") for _ in range(1000))))
    assert (beside[:300] != tab.pixels()[:300]).any()
    tab.page.tap("#save")  # before the pinch, since Chromium may take a tap after a fast gesture for stopping it
    expect(tab.status).to_contain_text("Saved a.png: grade cannot tell")
    tab.idle()
    tab.pixels()
    fingers, zoom = tab.page.context.new_cdp_session(tab.page), int(tab.page.inner_text("#zoom")[:-1])
    for kind, apart in (("touchStart", 100), ("touchMove", 150)):
        points = [{"x": 200, "y": 300}, {"x": 200 + apart, "y": 300}]
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    fingers.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.pixels()
    assert int(tab.page.inner_text("#zoom")[:-1]) == pytest.approx(1.5 * zoom, abs=2)

    tab.open("b.png")
    tab.press("3", "Enter")
    tab.open("d.png")
    assert any(tab.press("Tab") or tab.page.locator("#questions input:focus").count() for _ in range(30))
    tab.press("Space", "ArrowDown")
    (chosen,) = tab.marked("unsaved")
    tab.press("Enter")
    assert server.table()["grade"].to_dict() == {"a.png": "", "b.png": "3", "d.png": chosen.replace("cannot tell", "")}


def test_a_heat_map_and_an_abstention(server, visit, films):
    folder = films(12)
    Image.new("L", (64, 64), 90).save(folder / "blank.png")
    loop = server.start(folder).loop
    tab = visit()
    tab.open(max(loop.studies.ids, key=lambda image: loop.heat_map(image, "Cardiomegaly")[256].max()))
    plain = tab.pixels()
    tab.press("h")
    expect(tab.page.locator("#map-note")).to_contain_text("evidence for Cardiomegaly")
    mapped, strength = tab.pixels(), loop.heat_map(tab.image, "Cardiomegaly")[256]
    strength = np.interp(np.linspace(0, 511, len(plain)), np.arange(512), strength)
    assert (mapped != plain)[strength > 0.4].mean() > 0.9 and (mapped == plain)[strength < 0.1].all()

    tab.open("blank.png")
    expect(tab.page.locator(".abstained").first).to_contain_text(
        f"abstains: {loop.predict('blank.png')[0]['abstained']}"
    )
    tab.press("a")
    assert not tab.marked("suggested") and not tab.marked("unsaved") and tab.page.is_hidden("#map-note")


def test_blind_readers_are_sent_no_suggestion_and_are_compared(server, visit, films):
    server.start(films(12), blind_share=0.5)
    anna = visit("Anna")
    assisted = anna.image
    anna.press("o", "Enter")
    sent, drawn = [], []
    anna.page.on("response", lambda response: sent.append(response) if "view/case" in response.url else None)
    anna.mode("blind draw")
    for keys in ("1o", "o", "1o"):
        drawn.append(anna.image)
        assert not anna.marked("suggested") and "%" not in anna.page.inner_text("#questions")
        assert anna.page.is_visible("#accept:disabled")  # or a click from habit would land on its neighbour
        anna.press(*keys, "Enter")
    assert len(sent) == 4 and not any("model" in response.text() for response in sent)
    assert server.table("blind.csv")["Cardiomegaly"].to_dict() == dict(zip(drawn, "101", strict=True))
    assert set(server.table().index) == {assisted, *drawn}

    ben = visit(None)
    ben.page.check("#blind")
    ben.log_in("Ben")
    ben.shows("")
    assert not server.loop.labels.seen["Ben"]
    ben.mode("second reading")
    for _ in range(4):
        assert "Anna" not in ben.page.inner_text("#questions")
        ben.press(*("1o" if ben.image == drawn[0] else "o"), "Enter")
    assert server.table("blind.csv")["Cardiomegaly"].to_dict() == dict(
        zip(drawn, ("1", "0", "cannot tell"), strict=True)
    )
    expect(ben.page.locator("#finished")).to_contain_text("No image is left")
    ben.press("l")
    row = ben.page.locator("#agreement tr", has_text="Cardiomegaly").locator("td")
    expect(row).to_have_text(["Cardiomegaly", "Anna and Ben", "4", "3", "75%", "0.50"])

    anna.mode("most uncertain")
    anna.open(drawn[1])
    anna.press("1", "Enter")  # after seeing the suggestion and Ben's answer
    assert [server.table(name).loc[drawn[1], "Cardiomegaly"] for name in ("blind.csv", "labels.csv")] == [
        "0",
        "cannot tell",
    ]
