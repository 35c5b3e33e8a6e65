"""A progress bar for Jupyter, which needs no widgets."""

import html
import secrets
import sys
from typing import Any, Self


class NotebookBar:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._id = secrets.token_hex(16)
        self._status = ""

    @classmethod
    def if_in_a_notebook(cls) -> Self | None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        return cls(shell) if getattr(shell, "kernel", None) else None

    def show(self, done: int, total: int, status: str) -> None:
        if status == self._status:
            return
        bar = f'<progress value="{done}" max="{total}" style="width:16em;vertical-align:middle"></progress>'
        forms = {"text/plain": status, "text/html": f'{bar} <span style="white-space:pre">{html.escape(status)}</span>'}
        self._shell.display_pub.publish(forms, transient={"display_id": self._id}, update=bool(self._status))
        self._status = status
