"""What a user does on the page at /ui, by the roles and labels that a screen reader gets."""

import json

from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'


def prompts(client):
    """The ids of each request that reached the scripted engine."""
    return [request.prompt.tolist() for request in client.engine.requests]


class Tab:
    def __init__(self, context, origin):
        self.page = context.new_page()
        self.page.set_default_timeout(20_000)
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note_error)
        self.page.on("request", lambda request: self._note_outside(request.url, origin))

    def _note_error(self, message):
        """A breach of the content security policy is logged as an error."""
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _note_outside(self, url, origin):
        if not url.removeprefix("blob:").startswith(f"{origin}/"):
            self.faults.append(url)

    def role(self, role, name=None):
        return self.page.get_by_role(role, name=name, exact=True)

    def shown(self, selector):
        return self.page.locator(selector).filter(visible=True)

    def click(self, name):
        self.role("button", name).last.click()

    def go(self, view):
        self.role("navigation", "Views").get_by_role("link", name=view).click()

    def sees(self, text):
        expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible()

    def give_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def set_json(self, title, value):
        if not self.role("textbox", title).is_visible():
            self.page.locator("summary", has_text=title).click()
        self.role("textbox", title).fill(value if isinstance(value, str) else json.dumps(value))

    def say(self, text):
        self.role("textbox", "Message").fill(text)
        self.page.keyboard.press("Enter")

    def chat(self, text):
        """Returns the reply's element, once it has ended."""
        turns = self.shown(".turn.assistant")
        before = turns.count()
        self.say(text)
        expect(turns.nth(before)).to_have_attribute("aria-busy", "false")
        return turns.nth(before)

    def paste(self, request, action="Show the prompt"):
        text = request if isinstance(request, str) else json.dumps(request)
        self.role("textbox", "Request").fill(text)
        self.click(action)
        expect(self.shown(".viewer, [role=alert]")).to_be_visible()

    def attach(self, name, data, kind="image/png"):
        with self.page.expect_file_chooser() as chooser:
            self.click("Attach an image")
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})

    def stored(self):
        """All that the browser keeps for the page."""
        return self.page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")

    def copied(self, button):
        self.click(button)
        return self.page.evaluate("navigator.clipboard.readText()")

    def tokens(self, kind):
        """The text of each token of that kind, in a sequence short enough to be drawn whole."""
        expect(self.shown(".token-text .token").first).to_be_visible()
        return self.shown(".token-text").locator(f".token.{kind}").all_text_contents()

    def fact(self, name):
        """The value under that name."""
        return self.shown(f"dt:text-is({json.dumps(name)}) + dd")

    def has_no_markup(self):
        return self.page.locator("main :is(img, script, b), dialog :is(img, b)").count() == 0

    def fits_its_window(self):
        return self.page.evaluate(
            "[document.documentElement, document.querySelector('main')]"
            ".every((element) => element.scrollWidth <= element.clientWidth)"
        )
