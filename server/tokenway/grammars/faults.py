"""What can be wrong with a schema."""


class Fault(Exception):
    def __init__(self, keyword: str, path: str, cause: str) -> None:
        shown = path if len(path) < 300 else f"{path[:150]}...{path[-100:]}"
        super().__init__(f"`{keyword}` at {shown}: {cause}")
        self.keyword = keyword


class Impossible(Fault):
    """No value fits. A union can do without such a branch."""


def below(path: str, *steps: str | int) -> str:
    """A JSON pointer, for a message."""
    return "/".join([path, *(str(s)[:64].replace("~", "~0").replace("/", "~1") for s in steps)])
