"""What the server does for its chat page. tests/page has the page itself, in a browser."""

import json

import pytest
from served import fetch

from cera_wgpu.server.page import FILES, markdown

pytest_plugins = ["served"]


def test_the_files_need_no_key_and_have_a_strict_policy(client):
    assert {"/", "/page/main.js"} <= FILES.keys()
    for path in FILES:
        response = fetch(client, path, Authorization="")
        assert response.status == 200
        assert response.getheader("content-security-policy").startswith(
            "default-src 'none'; script-src 'self';"
        )
    assert fetch(client, "/page/../markdown.py", Authorization="").status == 404
    assert fetch(client, "/", Host="other.test").status == 403


def test_markdown_is_behind_the_guards_and_limits(client):
    own = f"http://127.0.0.1:{client.base_url.port}"
    assert json.loads(fetch(client, "/markdown", {"text": "*é*"}, Origin=own).text) == {
        "html": "<p><em>é</em></p>\n"
    }
    assert fetch(client, "/markdown", {"text": "a"}, Authorization="").status == 401
    assert fetch(client, "/markdown", {"text": "a"}, Origin="http://other.test").status == 403
    assert fetch(client, "/markdown", {"text": 1}).status == 400
    assert fetch(client, "/markdown", {"text": "a" * markdown.LARGEST_BODY}).status == 413


@pytest.mark.parametrize(
    "text", ["[" * 5000, "|a" * 200 + "\n" + "|-" * 200 + "\na" * 200 + "\n\nend"], ids=len
)
def test_markup_that_takes_much_work_is_refused(client, monkeypatch, text):
    monkeypatch.setattr(markdown, "MOST_STEPS", 4000)
    response = fetch(client, "/markdown", {"text": text})
    assert (response.status, "too much markup" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b onclick=f()>", "&lt;b onclick=f()&gt;"),
        ("[a](javascript:f) [b](/metrics)", "[a](javascript:f) [b](/metrics)"),
        ("![a](https://a.test/b.png)", '!<a href="https://a.test/b.png">a</a>'),
    ],
)
def test_a_reply_can_neither_run_nor_fetch_anything(text, html):
    assert markdown.to_html(text) == f"<p>{html}</p>\n"
