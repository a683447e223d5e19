"""What a result looks like on its way to JSON, a table or a page."""

from typing import Any

Fields = dict[str, Any]
