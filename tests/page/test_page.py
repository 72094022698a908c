"""The chat page, as its users work it."""

import base64
import io
import re

import pytest
from chatty import HI, loaded
from PIL import ExifTags, Image
from playwright.sync_api import expect

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def send(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def replies(page):
    return page.locator(".assistant .text")


def ask(page, server, question, answer):
    server.say(answer)
    send(page, question)
    expect(replies(page).last).to_have_text(answer)
    expect(button(page, "Send")).to_be_visible()


def said(request):
    return [message["content"] for message in request["messages"]]


def change_settings(page, fields):
    button(page, "Settings").click()
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    button(page, "Save").click()


def copied(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_a_real_model_answers(page):
    expected = loaded().complete([HI], 12, temperature=0)[0]
    change_settings(page, {"Temperature": "0", "Max tokens": "12"})
    send(page, "hi")
    expect(page.locator(".facts")).to_contain_text(
        re.compile(r"Cut off at the length limit.* 12 tokens · tiny")
    )
    button(page, "Copy reply").click()
    assert copied(page) == expected.text
    send(page, "x" * 500)
    expect(page.locator(".assistant .error").last).to_contain_text("too long for the model")


def test_a_reply_shows_as_it_comes(page, server):
    more = server.say(reasoning="Let me see.", end=False)
    send(page, "hi")
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.locator("summary").click()
    more.put({"content": "A **bold** 🎉\n\n```py\nif a < b:\n"})
    expect(page.locator(".text strong")).to_have_text("bold")
    for delta in {"content": "    pass\n```\n\n| n |\n|--:|\n| 1 |"}, None:
        more.put(delta)
    expect(page.get_by_role("cell")).to_have_css("text-align", "right")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    expect(page.locator(".facts")).to_have_text(re.compile(r"^\d+\.\d tokens/s · 7 tokens · tiny$"))
    button(page, "Copy code").click()
    assert copied(page) == "if a < b:\n    pass"


def test_what_is_written_stays_text(page, server):
    links = "[a](javascript:alert(1)) ![b](http://pictures.test/b.png)"
    server.say(f"{MARKUP} {links}\n\n```{MARKUP}\n{MARKUP}\n```", reasoning=MARKUP)
    send(page, MARKUP)
    for _ in "before a reload", "after it":
        expect(page.locator(".facts")).to_contain_text("7 tokens")
        for place in ".user .text", "details div", "pre", "#conversations a":
            expect(page.locator(place)).to_contain_text(MARKUP[:80])
        expect(page.locator("#messages :is(img, script, b), #conversations img")).to_have_count(0)
        expect(page.locator("#messages a")).to_have_text(["b"])
        assert page.title().startswith("<img")
        page.reload()


def test_stop_retry_and_edit(page, server):
    server.say("Once upon", end=False)
    send(page, "story")
    expect(replies(page)).to_have_text("Once upon")
    button(page, "Stop").click()
    expect(page.locator(".facts")).to_contain_text("Stopped")
    assert server.ended.wait(30)
    server.say("The end")
    button(page, "Retry").click()
    expect(page.locator(".facts")).to_contain_text("7 tokens")
    ask(page, server, "more", "No")

    server.say("Roses")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").first.fill("poem")
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_text(["Roses"])
    assert [*map(said, server.requests)] == [["story"], ["story"], ["story", "The end", "more"], ["poem"]]
    button(page, "Undo").click()
    expect(replies(page)).to_have_text(["The end", "No"])


def test_the_model_and_the_settings_reach_the_server(page, server):
    ask(page, server, "a", "b")
    page.get_by_label("Model").select_option("other")
    change_settings(page, {"System prompt": "Be brief.", "Temperature": "0", "Top-p": "0.5", "Seed": "7"})
    page.reload()
    ask(page, server, "c", "d")
    first, second = server.requests
    assert first.keys() == {"model", "messages", "stream", "stream_options"}
    assert said(second) == ["Be brief.", "a", "b", "c"]
    assert second.items() >= {"model": "other", "temperature": 0, "top_p": 0.5, "seed": 7}.items()


def test_conversations_are_kept(page, server):
    ask(page, server, "first", "one")
    other_tab = page.context.new_page()
    other_tab.goto(server.url)
    ask(other_tab, server, "second", "two")
    expect(page.get_by_role("link")).to_have_text(["second", "first"])

    server.say("half", end=False)
    send(page, "go on")
    expect(replies(page)).to_have_text(["one", "half"])
    box(page).fill("unsent")
    page.reload()
    expect(replies(page)).to_have_text(["one", "half"])
    expect(page.locator(".facts").last).to_contain_text("Stopped")
    expect(box(page)).to_have_value("unsent")

    page.get_by_role("link", name="second").click()
    expect(replies(page)).to_have_text(["two"])
    button(page, "Delete “second”").click()
    expect(other_tab.get_by_role("link")).to_have_text(["first"])
    button(page, "Undo").click()
    expect(replies(page)).to_have_text(["two"])


def test_a_reply_goes_on_behind_another_conversation(page, server):
    more = server.say("slow", end=False)
    send(page, "first")
    expect(replies(page)).to_have_text("slow")
    button(page, "New chat").click()
    ask(page, server, "second", "quick")
    more.put({"content": "ly"})
    more.put(None)
    page.get_by_role("link", name="first").click()
    expect(replies(page)).to_have_text(["slowly"])


def test_a_full_storage_is_reported(page, server):
    page.evaluate("""() => {
        for (let size = 1 << 22, i = 0; size; i++)
            try { localStorage.setItem(i, "x".repeat(size)) } catch { size >>= 1 }
    }""")
    ask(page, server, "a", "b")
    expect(page.locator("#notice")).to_contain_text("will not survive a reload")


def test_errors_are_in_words(page, server):
    error = page.locator(".assistant .error").last
    server.refuse(502, "a proxy's page")
    send(page, "a")
    expect(error).to_have_text("The server answered with HTTP status 502.")
    server.say("b", end=False).put({"error": {"message": MARKUP}})
    send(page, "c")
    expect(error).to_have_text(f"The server says: {MARKUP}")
    server.say("d", end=False).put("cut")
    send(page, "e")
    expect(error).to_contain_text("broke before the reply ended")
    expect(replies(page).last).to_have_text("d")
    assert said(server.requests[-1]) == ["c", "b", "e"]
    page.context.set_offline(True)
    button(page, "Retry").click()
    expect(error).to_contain_text("cannot be reached")


def test_the_key_is_asked_for(locked_server, visit):
    page = visit(locked_server.url)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("did not accept that key")).to_be_visible()
    button(page, "Cancel").click()
    button(page, "Try again").click()
    page.get_by_label("API key").fill(" key-for-tests ")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("tiny")
    page.reload()
    locked_server.say("*in*")
    send(page, "a")
    expect(page.locator(".text em")).to_have_text("in")
    assert "key-for-tests" not in page.evaluate("JSON.stringify(localStorage)")


def test_by_keyboard(page, server):
    press = page.keyboard.press
    server.say("one", end=False)
    for key in "a", "Shift+Enter", "b", "Enter":
        press(key)
    expect(replies(page)).to_have_text("one")
    press("Escape")
    expect(page.locator(".facts")).to_contain_text("Stopped")
    server.say("two")
    for key in "ArrowUp", "c", "Enter":
        press(key)
    expect(page.get_by_role("status")).to_have_text("two")
    expect(box(page)).to_be_focused()
    for name in "Attach images", "Retry":
        press("Shift+Tab")
        expect(button(page, name)).to_be_focused()
    assert [*map(said, server.requests)] == [["a\nb"], ["a\nbc"]]


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page, server):
    more = server.say("line\n\n" * 80 + "first end", end=False)
    send(page, "a")
    expect(page.get_by_text("first end")).to_be_in_viewport()
    page.mouse.move(700, 300)
    page.mouse.wheel(0, -10_000)
    expect(page.locator(".user")).to_be_in_viewport()
    more.put({"content": "\n\nsecond end"})
    expect(page.get_by_text("second end")).to_be_attached()
    expect(page.locator(".user")).to_be_in_viewport()
    button(page, "Go to the latest message").click()
    expect(page.get_by_text("second end")).to_be_in_viewport()


def test_on_a_phone_over_plain_http(locked_server, visit):
    page = visit(locked_server.other_url, **PHONE)
    page.get_by_label("API key").fill("key-for-tests")
    button(page, "Connect").tap()
    locked_server.say(f"{'w' * 200}\n\n```\n{'code ' * 50}\n```\n\n{'|column' * 20}\n{'|-' * 20}")
    send(page, "x" * 100)
    expect(page.get_by_role("table")).to_be_visible()
    widths = "[document.documentElement.scrollWidth, document.querySelector('#scroller').scrollWidth]"
    assert page.evaluate(widths) == [360, 360]
    button(page, "Copy code").tap()
    box(page).press("ControlOrMeta+v")
    box(page).press("Enter")
    expect(box(page)).to_have_value("code " * 50 + "\n")
    button(page, "Show conversations").tap()
    button(page, "New chat").tap()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(replies(page)).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_colours_follow_the_system_and_can_be_read(page, scheme):
    def luminance(selector, name):
        colour = page.locator(selector).evaluate(f"element => getComputedStyle(element).{name}")
        channels = (((int(value) / 255 + 0.055) / 1.055) ** 2.4 for value in re.findall(r"\d+", colour))
        return 0.05 + sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), channels))

    page.emulate_media(color_scheme=scheme)
    background = luminance("body", "backgroundColor")
    for text in luminance("body", "color"), luminance("#about", "color"):
        assert (background / text if scheme == "light" else text / background) > 4.5


def picture(size, format="PNG", **options):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images").click()
    types = {"png": "image/png", "jpg": "image/jpeg"}
    chooser.value.set_files(
        [{"name": name, "mimeType": types[name[-3:]], "buffer": data} for name, data in files]
    )


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]
    return [base64.b64decode(url.partition(";base64,")[2]) for url in urls]


def test_images_are_chosen_pasted_and_dropped(page, server):
    small, turned = picture((8, 4)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    photo = picture((4096, 1024), "JPEG", exif=turned)
    choose(page, ("photo.jpg", photo), ("broken.png", b"no image"), ("unwanted.png", small))
    expect(page.locator("#notice")).to_contain_text("broken.png is not an image")
    button(page, "Remove unwanted.png").click()
    box(page).evaluate(
        """(box, bytes) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
            box.dispatchEvent(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
        }""",
        list(small),
    )
    ask(page, server, "What?", "Red")
    (message,) = server.requests[0]["messages"]
    sent, *others = images_in(message)
    assert (Image.open(io.BytesIO(sent)).size, others) == ((512, 2048), [small, small])
    assert message["content"][-1] == {"type": "text", "text": "What?"}

    page.reload()
    expect(page.get_by_alt_text("Attached image").last).to_have_js_property("naturalWidth", 8)
    ask(page, server, "Sure?", "Yes")
    assert said(server.requests[1]) == [message["content"], "Red", "Sure?"]


def test_a_model_that_cannot_see_says_so_and_the_chat_goes_on(page, server):
    choose(page, ("a.png", picture((8, 4))))
    button(page, "Send").click()
    expect(page.locator(".assistant .error")).to_contain_text(re.compile("The server says: .*image"))
    expect(page.get_by_role("link")).to_have_text(["Image"])
    ask(page, server, "Never mind", "Fine")
    assert said(server.requests[0]) == ["Never mind"]
