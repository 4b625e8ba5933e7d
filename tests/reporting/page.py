import base64
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path=None, source=None):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(source or path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [base64.b64decode(s.removeprefix("data:image/png;base64,")) for s in sources]
