import pytest
from matplotlib.figure import Figure

from tests.commands import main


@pytest.fixture
def panels(monkeypatch):
    """Runs `agnoload plan --plot`, and gives the panels of the picture that it saves, by name."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))

    def draw(line):
        assert main(["plan", *line.split(), "--plot", "plan.png"]) == 0
        return {axes.get_label(): axes for axes in saved.pop().axes}

    return draw
