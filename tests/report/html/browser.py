"""Opens a page in the Chromium on PATH, and notes all that it logs and asks for."""

import contextlib
import shutil

_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        yield browser
        browser.close()


def visit(browser, path, width=1360, height=900):
    """The page once every figure is drawn, and whatever should not have happened on the way."""
    page, troubles = browser.new_page(viewport={"width": width, "height": height}), []
    page.on("console", lambda message: troubles.append(f"{message.type}: {message.text}"))
    page.on("pageerror", lambda error: troubles.append(f"exception: {error}"))
    page.on("dialog", lambda dialog: (troubles.append("a dialog"), dialog.dismiss()))
    page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url))
    page.set_default_timeout(120_000)
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page, troubles
